"""The names and numbers in one line of free text. It knows how people write them, and no framework.

Lines arrive decoded as Latin-1, so that a position in the text is one in the bytes.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from nightbook.logs import counters
from nightbook.store import roles

NUMBER = (
    r"[-+]?(?:1\.#(?:INF|IND|QNAN)|(?:\d++(?:\.\d*+)?|\.\d++)(?:e[-+]?\d++)?|(?:nan|inf(?:inity)?)(?=xxx|ms|[^a-z_]|$))"
)
_FLAGS = re.ASCII | re.IGNORECASE
_WORD = r"[a-z_][\w@/.-]*+"
_STANDING = re.compile(
    rf"(?:(?<![\w.@#])(?<![a-z]-)(?<![a-z]/)|(?<=iter|step|poch|rank|atch))(?:\d++,\d++(?![.,]\d)(?<=,\d\d\d)|{NUMBER})",
    _FLAGS,
)
# Dates, clock times, places in source files, wrappers of scalars, and the drawing of a progress bar.
_NOISE = re.compile(
    r"^[IWEF]\d++ [\d:.]++ ++\d++ |(?<![\d.])\d++([-/.])\d++\1\d++T?|(?<!\d)\d++/\d++ (?=\d++:\d)"
    r"|(?<![\d.])\d++(?::\d++)++(?:[.,]\d++)?(?![.\d])|\.(?:py|cc|cpp|hpp|h|cu):\d++|\b(?:tf\.|np\.)?(?:tensor|array|float\d\d)\("
    r"|(?<!\d)\d++%\s*+\|[^|]{0,400}\||(?<![\d.])[\d.]++ ?(?:it/s|s/it)|(?<=iter|step|poch|atch)[-_](?=\d)",
    _FLAGS,
)
_SPENT_BAR = re.compile(r"^.{0,60}?\d%\s*\|.{0,500}?(?:it/s|s/it)\](?=\s*\S)")
_NAMED = re.compile(
    rf"""(?<![\w/.@-])({_WORD}(?: {_WORD}){{0,7}}+)(?: ?\([\w%/]{{1,8}}\))?["'\]]*+\s*+(?:[:=#]++|->)?[\s"'\[(]*+$""",
    _FLAGS,
)
_LISTS = re.compile(r"\[((?:'[^']{1,60}',? ?){1,30})\] ?[=:] ?\[([^\]]{1,1000})\]")
_KEYED = re.compile(r"""\b(?:key|name|tag|metric)["']?\s*[:=]\s*["']([^"']{1,80})["']""", _FLAGS)
_NAME_AFTER = re.compile(r" (?:(?:avg |train )?loss|avg)(?:[,;]|\s*$)", _FLAGS)
_SPLIT = re.compile(rf"(?<![\w/.-])({'|'.join(roles.HELD_OUT)}|train|training)(?![\w/=-]|\.\w)", _FLAGS)
_BAR = re.compile(r"\[[=>.]{8,}\]|(?:\xe2\x94\x81){5}")
# As some locales write: 2,400.5 and 2.400,5 and 1,200,000 and 0,95.
_GROUPED = re.compile(
    r"[-+]?(?:\d{1,3}(?:,\d{3})+\.\d+|\d{1,3}(?:\.\d{3})+,\d+|\d{1,3}(?:,\d{3}){2,}|\d+,\d+(?:e[-+]?\d+)?)(?![.,]?\d)",
    _FLAGS,
)
_OBJECT = re.compile(r"""["']([^"']{1,80})["']: ?\{[^{}]*$""")
_SUMMARY = {"mean": True, "avg": True, "num": False, "std": False, "min": False, "max": False, "count": False}
_NO_NUMBER = re.compile(r"""\bloss["']? ?[:=] ?["']?(null|n/a)\b""", _FLAGS)
_FILLER = {"is", "was", "of", "value", "now", "at", "after", "for", "in", "on"}
_NO_NAME = {"s", "ms", "sec", "secs", "seconds", "wps", "mb", "gb", "gib", "info", "debug", "warning", "root"}


class Field(NamedTuple):
    name: str
    start: int
    end: int


@dataclass
class Fields:
    values: list[Field] = field(default_factory=list)
    counters: dict[str, Field] = field(default_factory=dict)  # by role; `of` is the end of a progress bar
    guessed: bool = False  # the step has no name
    redrawn: bool = False  # a progress bar, of which the last drawing counts
    unread: bool = False  # it has a loss that is no number
    listed: bool = False  # it has a list of values, of which this is the first
    blank: tuple[str, ...] = ()  # the losses whose cells are empty
    decimal_comma: bool = False  # it is a row with such numbers, so a point in its step marks thousands
    kpi: bool = False  # it has final figures, which gate

    def add(self, found: Field, text: str) -> None:
        role, written = counters.role(found.name), text[found.start : found.end]
        count = r"[\d.,e-]+" if role == "epoch" else r"[\d,' ]+(\.0+)?|\d\.\d+e\+\d+"
        if self.decimal_comma:
            count += r"|\d{1,3}(\.\d{3})+"
        if role != "value" and re.fullmatch(count, written):
            self.counters.setdefault(role, found)
        elif all(found.name != other.name for other in self.values):
            self.values.append(found)


def in_text(text: str) -> Fields:
    fields = Fields(redrawn="%|" in text and not _SPENT_BAR.match(text))
    fields.unread = bool(_NO_NUMBER.search(text))
    plain = _NOISE.sub(_blank, _SPENT_BAR.sub(_blank, text))
    if plain.count("|") == 3 and plain.lstrip().startswith("|"):  # a table with one name and one value a row
        plain = plain.replace("|", ":")
    listed = _listed_names(plain)
    keyed = _KEYED.search(plain)
    unnamed: list[Field] = []
    position, split, before, outer = 0, "", "", ""
    for number in _STANDING.finditer(plain):
        if number.start() < position:  # the rest of one with separators
            continue
        gap, whole = plain[position : number.start()], number[0].isdigit()
        outer = inside[1] if (inside := _OBJECT.search(gap[-300:])) else "" if "}" in gap else outer
        split = roles.HELD_OUT.get(found[-1].lower(), "") if (found := _SPLIT.findall(gap)) else split
        name = listed.get(number.start()) or _name_in(gap, glued=bool(position))
        if not name and not whole:
            name = _name_elsewhere(before, plain[number.end() : number.end() + 20])
        if keyed and name == "value":
            name = roles.normalised(keyed[1])
        if outer and name in _SUMMARY:  # as in "loss": {"mean": 2.3, "std": 0.1}
            name = roles.normalised(outer if _SUMMARY[name] else f"{outer} {name} std")
        grouped = _GROUPED.match(plain, number.start()) if name and "[" not in gap[-2:] else None
        if grouped and (roles.is_measure(name) or grouped[0].count(",") > 1):
            number = grouped
        fields.listed |= bool(
            name
            and gap.endswith("[")
            and roles.is_measure(name)
            and plain[number.end() :].lstrip(") ")[:1] in (",", *"0123456789-")
        )
        place, position, before = Field(name, *number.span()), number.end(), name
        if gap.strip() == "/":
            if "step" in fields.counters and _BAR.search(text):
                fields.counters.setdefault("of", place)
        elif whole and not name and not fields.values:
            if plain[position : position + 6].lstrip().startswith("/"):
                if "step" in fields.counters and not fields.counters["step"].name and "epoch" not in fields.counters:
                    fields.counters["epoch"] = fields.counters.pop("step")  # as in `[2/25][10/782]`
                fields.counters.setdefault("step", place)
            else:
                unnamed.append(place)
        elif name:
            qualify = split and counters.role(name) == "value" and not roles.is_held_out(name) and "train" not in name
            fields.add(place._replace(name=f"{split}_{name}" if qualify else name), plain)
    if unnamed and not {"step", "total_step"} & fields.counters.keys():
        fields.counters["step"], fields.guessed = unnamed[-1], True
        if len(unnamed) == 2:
            fields.counters.setdefault("epoch", unnamed[0])
    return fields


def _blank(match: re.Match[str]) -> str:
    return " " * len(match[0])


def _listed_names(text: str) -> dict[int, str]:
    """For `['a', 'b'] = [1, 2]`, the name of the number at each position."""
    found = {}
    for lists in _LISTS.finditer(text):
        numbers = _STANDING.finditer(text, *lists.span(2))
        for name, number in zip(re.findall("'([^']+)'", lists[1]), numbers, strict=False):
            found[number.start()] = roles.normalised(name)
    return found


def _name_in(gap: str, glued: bool) -> str:
    """The name at the end of the text between two numbers. `glued`: the gap may begin with the first one's unit."""
    short = re.sub(r"(?:\t|  )\s*+(?=[A-Za-z])", " | ", gap.rstrip()[-120:])
    if not (match := _NAMED.search(short)):
        return ""
    words = match[1].split(" ")
    if glued and match.start() == 0 and len(words) > 1:
        del words[0]
    while len(words) > 1 and (words[0].lower() in _NO_NAME or "/s" in words[0][-4:]):
        del words[0]
    while len(words) > 1 and words[-1].lower() in _FILLER:
        del words[-1]
    return roles.normalised(" ".join(words[-5:]))


def _name_elsewhere(before: str, after: str) -> str:
    """For `loss at step 10: 0.5` and `0.5 avg loss,`."""
    if named := re.fullmatch(r"(\w*(?:loss|cost|perplexity|accuracy)\w*?)_(?:at|after|for|in|on|of)_\w+", before):
        return named[1]
    return "loss" if _NAME_AFTER.match(after) else ""
