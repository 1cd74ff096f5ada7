"""Reading numbers in bulk. Lines that differ only in their digits have one shape, which is understood once."""

import math
import re
import unicodedata
from contextlib import suppress

import numpy as np

from nightbook.logs.series import Indices, Numbers
from nightbook.logs.text.free_text import Field

# A number's first and last run of digits in its line, and how many bytes lie before and after; or its fixed value.
Place = tuple[int, int, int, int] | float

_COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_TYPOGRAPHY = {"\ufeff": b"", "\u00a0": b" ", "\u202f": b" ", "\u2212": b"-"}
_FULL_WIDTH = re.compile(rb"\xef\xbc[\x81-\xa0]")  # digits and punctuation, as East Asian keyboards type them
_RUN = 1  # the byte that stands for a run of digits
_BREAKS = bytes.maketrans(b"\r\x08\x00\x01", b"\n\n  ")
_IN_NAME = np.array([chr(byte).isascii() and (chr(byte).isalpha() or chr(byte) in "_@") for byte in range(256)])
_WIDEST = 32


class Chunk:
    """Whole lines of a log. Each drawing of a progress bar is a line."""

    def __init__(self, data: bytes) -> None:
        if not data.isascii():
            data = _FULL_WIDTH.sub(lambda wide: unicodedata.normalize("NFKC", wide[0].decode()).encode(), data)
            for typed, plain in _TYPOGRAPHY.items():
                data = data.replace(typed.encode(), plain)
        self.ambiguous = False  # a value such as 1,234 was taken for a thousand and more
        self._raw = _COLOUR.sub(b"", data) if b"\x1b" in data else data
        self.data = self._raw.translate(_BREAKS)
        self._bytes = np.frombuffer(self.data + bytes(_WIDEST), np.uint8)
        view = self._bytes[:-_WIDEST]
        self.ends = np.flatnonzero(view == ord("\n"))
        self._begins = np.concatenate([[0], self.ends[:-1] + 1])
        digit = (view - ord("0")) < 10
        edges = np.flatnonzero(np.diff(digit, prepend=False))
        starts, stops = edges[::2], edges[1::2]
        named = (stops - starts <= 2) & _IN_NAME[view[starts - 1]]  # as in acc1 and top5: part of the shape
        self._starts, self._stops = starts[~named], stops[~named]
        self._first_run = np.searchsorted(self._starts, self._begins)
        space, kept, outline = view == ord(" "), ~digit, view.copy()
        kept[1:] &= ~(space[1:] & space[:-1])
        kept[starts] = kept[stops[named] - 1] = True
        outline[self._starts] = _RUN
        self._shapes = outline[kept].tobytes().split(b"\n")[:-1]
        self._real_breaks = np.cumsum(np.frombuffer(self._raw, np.uint8)[self.ends] == ord("\n"))

    def by_shape(self) -> list[tuple[bytes, Indices]]:
        """Each shape with its lines, in the order of their first ones."""
        numbered = {shape: number for number, shape in enumerate(dict.fromkeys(self._shapes))}
        numbers = np.fromiter(map(numbered.__getitem__, self._shapes), np.intp, len(self._shapes))
        order, bounds = np.argsort(numbers, kind="stable"), [0, *np.bincount(numbers).cumsum().tolist()]
        return [(shape, order[bounds[number] : bounds[number + 1]]) for shape, number in numbered.items()]

    def line(self, index: int) -> bytes:
        return self.data[self._begins[index] : self.ends[index]]

    def file_lines(self, index: int) -> int:
        """How many of the file's own lines end before line `index`."""
        return int(self._real_breaks[index - 1]) if index else 0

    def place_of(self, field: Field, index: int) -> Place:
        """Where `field` of line `index` is in every line of that shape."""
        start, end, base = self._begins[index] + field.start, self._begins[index] + field.end, self._first_run[index]
        first, last = np.searchsorted(self._starts, start), np.searchsorted(self._starts, end) - 1
        if first > last or b"#" in self.data[start:end]:
            return _parsed(self.data[start:end])
        return int(first - base), int(last - base), int(self._starts[first] - start), int(end - self._stops[last])

    def numbers(self, place: Place, lines: Indices, whole: bool = True, decimal_comma: bool = False) -> Numbers:
        """`whole`: they are counts, in which a comma can only mark thousands. With `decimal_comma` a point does."""
        if isinstance(place, float):
            return np.full(len(lines), place)
        runs = self._first_run[lines]
        starts, ends = self._starts[runs + place[0]] - place[2], self._stops[runs + place[1]] + place[3]
        lengths = (ends - starts)[:, None]
        columns = np.arange(min(max(int(lengths.max()), 1), _WIDEST))
        texts = (self._bytes[starts[:, None] + columns] * (columns < lengths)).view(f"S{len(columns)}")[:, 0]
        if lengths.max() <= _WIDEST and not decimal_comma:
            with suppress(ValueError), np.errstate(all="ignore"):
                return texts.astype(float)
        written = [self.data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
        if decimal_comma:
            written = [re.sub(rb"\.(?=\d{3}(\.|$))", b"", text) for text in written]
        comma = b"" if all(re.fullmatch(rb"[1-9]\d{0,2},\d{3}", text) for text in written) else b"."
        self.ambiguous |= not comma and not whole
        return np.array([_parsed(_ungrouped(text, comma)) for text in written])


def _ungrouped(text: bytes, lone_comma: bytes) -> bytes:
    """Of a comma and a point, the last is the decimal mark."""
    text = text.translate(None, b" '")
    if b"." in text and b"," in text:
        return (
            text.replace(b",", b"")
            if text.rfind(b".") > text.rfind(b",")
            else text.replace(b".", b"").replace(b",", b".")
        )
    return text.replace(b",", lone_comma if text.count(b",") == 1 else b"")


def _parsed(text: bytes) -> float:
    with suppress(ValueError):
        return float(text)
    return math.nan
