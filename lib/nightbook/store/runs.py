"""Finding the run records in what a user names: a night's folder, a recipe's, or a file."""

from pathlib import Path

from nightbook.errors import UsageError
from nightbook.store import files
from nightbook.store.record import RECORD_FILE, RunRecord


def holds_records(folder: Path) -> bool:
    return any(folder.glob(f"**/{RECORD_FILE}"))


def is_record(path: Path) -> bool:
    """Whether a file is one of ours, under any name, and not another program's log."""
    with path.open("rb") as file:
        head = file.read(400)
    return path.name == RECORD_FILE or all(key in head for key in (b'"format"', b'"recipe"', b'"profile"'))


def load(path: Path) -> list[RunRecord]:
    found = (
        [path] if path.is_file() else sorted(path.glob(f"**/{RECORD_FILE}"), key=lambda file: (len(file.parts), file))
    )
    if not found:
        raise UsageError(f"{path} holds no {RECORD_FILE}. Give a night's folder, such as runs/latest, or a recipe's.")
    return [files.read(file, RunRecord) for file in found]
