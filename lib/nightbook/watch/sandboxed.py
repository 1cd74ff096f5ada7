"""Preparing a sandbox for a command, and reading what became of it."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from nightbook.errors import NightbookError, UsageError
from nightbook.sandbox import caches, scratch
from nightbook.sandbox.plan import WAYS, Report, Sandbox, Stamps, Way, inside

Folders = Sequence[str | os.PathLike[str]]

# A check runs its command several times, and a later run must be able to save where an earlier one did.
_left_behind: Stamps = {}


def exempted(folders: Folders, home: Path) -> list[str]:
    """The real paths of the `folders` that the user lets a command change. They are made if need be."""
    named = [folders] if isinstance(folders, str | os.PathLike) else folders
    paths = [os.path.realpath(home / os.path.expanduser(folder)) for folder in named]
    for path in paths:
        if inside(os.path.realpath(home), path):
            raise UsageError(
                f"{path} cannot be written through: the command works in it, so nothing would be protected. "
                "Name only the folder that it must change, such as the one for its prepared data."
            )
        try:
            os.makedirs(path, exist_ok=True)
        except OSError as error:
            raise UsageError(f"{path} cannot be written through: {error.strerror}. Name a folder.") from None
    return paths


@contextmanager
def prepared(home: Path, through: Sequence[str] = (), ways: Sequence[Way] = WAYS, site: str = "") -> Iterator[Sandbox]:
    with scratch.made() as folder:
        sandbox = Sandbox(folder, [*caches.folders(os.path.realpath(home)), *through], list(ways), _left_behind, site)
        os.mkdir(sandbox.shared)
        yield sandbox


def report_of(sandbox: Sandbox) -> Report:
    """Once its command has ended."""
    try:
        report = Report(**json.loads(Path(sandbox.report_file).read_text()))
    except (OSError, ValueError):
        raise NightbookError(
            f"The command's sandbox broke, or was killed. Check the free space in {os.path.dirname(sandbox.scratch)}, "
            "or set TMPDIR to another folder."
        ) from None
    _left_behind.update(report.left)
    return report
