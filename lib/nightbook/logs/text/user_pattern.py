"""Finding the values with the regular expression that the user gave."""

import math
import re
from contextlib import suppress

import numpy as np

from nightbook.errors import UsageError
from nightbook.logs.series import ORDER, STEP, VALUE, Key, Numbers, new_rows
from nightbook.logs.text.line_shapes import Chunk
from nightbook.store import roles


def compiled(pattern: str) -> re.Pattern[bytes]:
    try:
        found = re.compile(pattern.encode(), re.MULTILINE)
    except re.error as error:
        raise UsageError(f"The pattern is no regular expression: {error}. Correct it.") from error
    if found.groups <= ("step" in found.groupindex):
        raise UsageError(r"The pattern captures no value. Put it in a group, as in: step (?P<step>\d+) L=(\S+)")
    return found


def matches(pattern: re.Pattern[bytes], chunk: Chunk) -> list[tuple[Key, Numbers]]:
    """Each named group is a series, and the first unnamed one is the loss."""
    groups = dict(pattern.groupindex)
    groups.setdefault("loss", next((n for n in range(1, pattern.groups + 1) if n not in groups.values()), 0))
    step, matched, result = groups.pop("step", 0), list(pattern.finditer(chunk.data)), []
    for name, group in groups.items():
        points = []
        for match in matched if group else ():
            with suppress(TypeError, ValueError):  # the group did not take part, or is no number
                points.append((match.start(group), float(match[step]) if step else math.nan, float(match[group])))
        if points:
            rows = new_rows(len(points))
            rows[:, [ORDER, STEP, VALUE]] = points
            rows[:, ORDER] = np.searchsorted(chunk.ends, rows[:, ORDER])  # from a place in the bytes to its line
            result.append((Key(roles.normalised(name), "step" if step else "none"), rows))
    return result
