"""Reading a series that is written all at once: as a printed list, or as a file of nothing but numbers."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

from nightbook.checks.health.divergence import MIN_POINTS
from nightbook.logs.series import MAX_POINTS, ORDER, VALUE, Key, Series, new_rows
from nightbook.logs.text.free_text import NUMBER
from nightbook.store import roles

_WRAPPED = re.compile(r"\b(?:np\.|tf\.)?(?:tensor|array|float\d\d)\(|, ?(?:device|dtype|grad_fn)=[^,)]*|\)")
_LIST = re.compile(r"""([A-Za-z_][\w /@.-]{0,80}?)["']?\s*[:=]?\s*\[([^\[\]]*)""")
_VALUE = re.compile(NUMBER, re.IGNORECASE)
_HEADING = re.compile(r"[#=\s]*+([A-Za-z_][\w /-]{0,60}+)[:=\s]*+")
_NO_NUMBER = re.compile(r"\s*(#\S+|n/?a|null|none)\s*", re.IGNORECASE)
SHORTEST = 3


def lists_in(line: str) -> dict[str, list[float]]:
    found = {}
    for named in _LIST.finditer(_WRAPPED.sub("", line)):
        if len(values := numbers_in(named[2])) >= SHORTEST:
            found[roles.normalised(named[1])] = values
    return found


def numbers_in(text: str) -> list[float]:
    """Empty if it holds anything else."""
    words = re.findall(r"[^\s,;\[\]]+", text)
    return [float(word) for word in words] if all(_VALUE.fullmatch(w) and "#" not in w for w in words) else []


def with_names(content: bytes, file: str) -> bytes:
    """A file that is mostly one column of numbers, or one row, with a name before each. Empty for any other.

    The name is that of the last heading that has one, or else the file's own.
    """
    lines = [line for line in content.decode("utf-8-sig", "replace").splitlines() if line.strip()]
    numbers = [[math.nan] if line == '""' else numbers_in(line) for line in lines]  # so pandas writes a lone NaN
    rows = [row for row in numbers if row]
    if 2 * len(rows) < len(lines) or (len(rows) > 1 and max(map(len, rows)) > 1):
        return b""
    name, named, found = roles.normalised(Path(file).name.partition(".")[0]), [], False
    for line, row in zip(lines, numbers, strict=True):
        if (heading := _HEADING.fullmatch(line)) and not row and roles.is_measure(roles.normalised(heading[1])):
            name = roles.normalised(heading[1])
        elif row and roles.is_measure(name):
            named += [f"{name}: {value!r}" for value in row]
            found = True
        else:  # which may be a crash, or a spreadsheet's mark for no number
            named.append(f"{name}: n/a" if found and _NO_NUMBER.fullmatch(line) else line)
    return "\n".join([*named, ""]).encode() if found else b""


def unfold(found: dict[Key, Series], lists: Mapping[str, tuple[int, list[float]]]) -> list[str]:
    """A list that is printed once, or again as it grows, becomes a whole series. It gives the names of the others."""
    partly = []
    for name, (order, values) in lists.items():
        keys = [key for key in found if key.name == name]
        same_start = all((found[key].values == values[0]).all() or found[key].count == 1 for key in keys)
        if same_start and (len(values) >= MIN_POINTS or not any(key.level in ("step", "guessed") for key in keys)):
            for key in keys:
                del found[key]
            rows = new_rows(len(values))
            rows[:, ORDER], rows[:, VALUE] = order, values
            series = found[Key(name, "none")] = Series(MAX_POINTS)
            series.add(rows, distinct_steps=False, redrawn=False)
        else:
            partly.append(name)
    return partly
