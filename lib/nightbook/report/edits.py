"""The lines in which a run's code differs from an earlier run's."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from nightbook.checks.changes import edited
from nightbook.store.sources import Sources

_MAX_FILES, _MAX_LINES, _WIDEST = 10, 200, 300


@dataclass(frozen=True)
class Edits:
    since: str  # such as "the baseline"
    files: dict[str, list[str]]  # the lines of each one's unified diff; none where they are not shown


def since(what: str, was: Mapping[str, str], now: Mapping[str, str], stores: Sequence[Sources]) -> list[Edits]:
    """One entry, or none if no file was edited."""
    files: dict[str, list[str]] = {}
    for name in edited(was, now):
        old, new = (_text(code[name], stores) if len(files) < _MAX_FILES else None for code in (was, now))
        files[name] = [] if old is None or new is None else _difference(old, new)
    return [Edits(what, files)] if files else []


def _text(digest: str, stores: Sequence[Sources]) -> str | None:
    return next((text for store in stores if (text := store.text(digest)) is not None), None)


def _difference(old: str, new: str) -> list[str]:
    found = difflib.unified_diff(old.splitlines(), new.splitlines(), lineterm="", n=2)
    lines = [line if len(line) <= _WIDEST else f"{line[:_WIDEST]}…" for line in islice(found, 2, _MAX_LINES + 3)]
    return [*lines[:_MAX_LINES], "@@ There is more. @@"] if len(lines) > _MAX_LINES else lines
