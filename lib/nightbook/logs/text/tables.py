"""Rows under a header: CSV with any usual separator, Markdown, and columns aligned with spaces."""

import csv
import re
from itertools import accumulate, pairwise
from typing import NamedTuple

from nightbook.logs import counters
from nightbook.logs.text import known_programs
from nightbook.logs.text.free_text import NUMBER, Field, Fields
from nightbook.store import roles

_SEPARATORS = "\t;|,"
_MAX_COLUMNS = 300
_SEPARATED = r"-?(?:\d{1,3}(?:[, ']\d{3})++(?:[.,]\d++)?|\d{1,3}(?:\.\d{3})+(?:,\d++|\.\d{3})|\d++,\d++(?:e[-+]?\d++)?)"
_CELL = re.compile(rf"""[\s"'\[]*+({_SEPARATED}|{NUMBER})(?:/\d+|[ a-z%]{{0,3}})[\s"'\]:]*+""", re.IGNORECASE)
_NO_HEADING = re.compile(r"^[-+]?[\d.]|[=:]\s*\S|[{}]|[:?!]$")
_BAR = re.compile(r"(?<!\s):?\s++\d++%[|\s]")
_PAIR = re.compile(r"""[A-Za-z"'] ?[=:] ?[-\d]""")
_STAMP = re.compile(r"^\[?[\d/-]++[T ]\d++:[\d:.,]++Z?\]? (?![,;|\t])")
_COMMENT = re.compile(r"^\s*(?:#+|%|//)\s*(?:(?:columns|fields|format):)?", re.IGNORECASE)
_TWO_WORDS = re.compile(
    rf"(?:(?:{'|'.join(roles.HELD_OUT)}|train|training|avg|mean|total|learning) )?\S+", re.IGNORECASE
)
_LONG_NAMES = ("metric", "name", "key", "tag")


class Header(NamedTuple):
    separator: str
    columns: tuple[str, ...]


def headers_in(text: str) -> list[Header]:
    """The ways in which a line may be a header. The number of cells in the rows below decides between them."""
    text = _without_stamp(text)
    if (separator := max(_SEPARATORS, key=text.count)) in text:
        readings = [[text[start:end].strip(' "') for start, end in _spans(text, separator)]]
    else:
        separator, lines = " ", dict.fromkeys([text.strip(), _COMMENT.sub("", text).strip()])
        readings = [cut(line) for line in lines for cut in (_TWO_WORDS.findall, re.compile(" {2,}").split, str.split)]
    found = list({len(cells): header for cells in readings if (header := _header(cells, separator))}.values())
    if separator != " " and _COMMENT.match(text):  # as NumPy saves a table: its header need not be written as its rows
        found += [Header(" ", header.columns) for header in found]
    return found


def _header(cells: list[str], separator: str) -> Header | None:
    if not cells or len(cells) > _MAX_COLUMNS or any(_NO_HEADING.search(cell) for cell in cells):
        return None
    if separator == " " and any(cell.count(" ") > 2 for cell in cells):  # a sentence
        return None
    plain = (roles.normalised(cell.encode("latin-1").decode(errors="replace")) for cell in cells)
    named = tuple("step" if cell == "#" else name for cell, name in zip(cells, plain, strict=True))
    columns = known_programs.columns(named)
    known = sum(counters.role(name) != "value" or roles.is_measure(name) for name in columns)
    return Header(separator, columns) if known >= (2 if separator == " " and len(cells) > 1 else 1) else None


def may_be_row(shape: bytes, header: Header) -> bool:
    """A quick first look at a line's shape, in which byte 1 stands for digits."""
    numbers = shape.count(1) + shape.lower().count(b"nan") + shape.lower().count(b"inf")
    needed = 2 * len(header.columns) / 3 if header.separator == " " else 1
    separators = shape.count(header.separator.encode()) + shape.count(b"\t")
    return numbers >= needed and separators >= len(header.columns) - 1


def row_in(text: str, header: Header) -> Fields | None:
    text = _without_stamp(text)
    bar = _BAR.search(text) if header.separator == " " else None
    spans = _spans(text[: bar.start()] if bar else text, header.separator)
    if len(spans) != len(header.columns):
        return None
    cells = dict(zip(header.columns, spans, strict=True))
    numbers = {name: found.span(1) for name, span in cells.items() if (found := _CELL.fullmatch(text, *span))}
    if not numbers or (header.separator == " " and 3 * len(numbers) < 2 * len(cells)):
        return None
    if len(numbers) == 1 and _PAIR.search(text):  # free text that happens to have as many commas
        return None
    words = {name: roles.normalised(text[start:end]) for name, (start, end) in cells.items() if name not in numbers}
    split = next((f"{roles.HELD_OUT[word]}_" for word in words.values() if word in roles.HELD_OUT), "")
    fields = Fields(redrawn=bool(bar), unread=any(word and roles.loss_rank(name) == 0 for name, word in words.items()))
    fields.blank = tuple(split + name for name, word in words.items() if not word and roles.loss_rank(name) == 0)
    fields.decimal_comma = header.separator != "," and any("," in text[start:end] for start, end in numbers.values())
    for name, span in numbers.items():
        if name == "value":  # one metric a row
            name = next((words[column] for column in _LONG_NAMES if words.get(column)), name)
        if name:
            fields.add(Field(split + name if counters.role(name) == "value" else name, *span), text)
    return fields


def _without_stamp(text: str) -> str:
    """A job's runner may put the time before every line."""
    return _STAMP.sub(lambda stamp: " " * len(stamp[0]), text)


def _spans(text: str, separator: str) -> list[tuple[int, int]]:
    """Where each cell begins and ends. The same places then serve every line of this shape."""
    if separator == " ":
        return [cell.span() for cell in re.finditer(r"\S+", text)]
    cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    starts = [0, *accumulate(len(part) + 1 for part in text.split(separator))]
    firsts = [0, *accumulate(cell.count(separator) + 1 for cell in cells)]  # a quoted cell may hold separators
    return [(starts[first], starts[after] - 1) for first, after in pairwise(firsts)]
