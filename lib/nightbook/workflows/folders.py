"""The nights' folders: one at a time, the link to the latest, resuming, and pruning."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from nightbook.errors import NightbookError, UsageError
from nightbook.store import files
from nightbook.store.files import Document
from nightbook.store.record import Kind
from nightbook.store.secrets import Redactor
from nightbook.store.summary import SUMMARY_FILE, Summary
from nightbook.workflows.plan import Request

LATEST = "latest"
_ASKED_FILE = ".request.json"
_NIGHT = re.compile(r"\d{4}-\d\d-\d\d_\d{6}(_\d+)?")


class Asked(Document):
    """What a night was asked to do, without its secrets."""

    recipes: list[str]
    profile: str | None
    device: str | None
    parameters: dict[str, str]
    kinds: list[Kind]
    require: list[Kind]

    @classmethod
    def of(cls, request: Request) -> "Asked":
        hide = Redactor(os.environ, request.parameters)
        return cls(**{name: hide(getattr(request, name)) for name in cls.model_fields if name != "format"})


@contextmanager
def only_night(out: Path) -> Iterator[None]:
    """Held while a night runs. The system frees it however the process ends."""
    _make(out, exist_ok=True)
    try:
        held = FileLock(out / ".lock").acquire(blocking=False)
    except Timeout:
        raise NightbookError(f"The last night is still running in {out}. Wait for it, or give another --out.") from None
    with held:
        yield


def new(out: Path, prefix: str = "") -> Path:
    """A fresh folder in `out`, named after the time."""
    stem = f"{prefix}{datetime.now():%Y-%m-%d_%H%M%S}"
    names = (stem if attempt == 1 else f"{stem}_{attempt}" for attempt in count(1))
    return next(folder for name in names if _make(folder := out.absolute() / name, exist_ok=False))


def begin(request: Request) -> Path:
    folder = new(request.out)
    files.write(folder / _ASKED_FILE, Asked.of(request))
    return folder


def clear(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


def point_latest_at(folder: Path) -> None:
    draft = folder.with_name(f".{LATEST}.link")
    draft.unlink(missing_ok=True)
    draft.symlink_to(folder.name, target_is_directory=True)
    draft.replace(folder.with_name(LATEST))


def unfinished(request: Request) -> tuple[Path, Request, Summary]:
    """The latest night, if a recipe of it has not been judged, with what it was asked and has found so far."""
    folder = (request.out / LATEST).resolve()
    if not (folder / _ASKED_FILE).exists():
        raise UsageError(f"{request.out} has no night to resume. Leave out --resume.")
    asked, summary = files.read(folder / _ASKED_FILE, Asked), files.read(folder / SUMMARY_FILE, Summary)
    if all(recipe.verdict != "error" for recipe in summary.recipes):
        raise UsageError(f"The night {folder.name} ran to its end. To begin another, leave out --resume.")
    stored, typed = asked.model_dump(exclude={"format"}), Asked.of(request).model_dump()
    unset = Asked.of(Request(request.suite, request.out)).model_dump()
    for name, value in stored.items():
        if typed[name] not in (value, unset[name]):
            raise UsageError(f"The night {folder.name} ran with {name} {value}. Give the same, or only --resume.")
    if Redactor.was_applied(asked.parameters) and not request.parameters:
        raise UsageError(
            f"The night {folder.name} had a secret parameter, which is not kept. Give its -p options again."
        )
    stored["parameters"] = request.parameters or asked.parameters
    return folder, replace(request, **stored), summary


def prune(out: Path, keep: int) -> None:
    """Remove all but the newest `keep` nights. Nothing else in `out` is touched."""
    nights = [path for path in out.iterdir() if _NIGHT.fullmatch(path.name) and (path / _ASKED_FILE).exists()]
    nights.sort(
        key=lambda path: (path.resolve() == (out / LATEST).resolve(), [*map(int, re.findall(r"\d+", path.name))])
    )
    for folder in nights[:-keep]:
        shutil.rmtree(folder, ignore_errors=True)


def _make(folder: Path, exist_ok: bool) -> bool:
    if not exist_ok and folder.exists():
        return False
    try:
        folder.mkdir(parents=True, exist_ok=exist_ok)
    except OSError as error:
        raise NightbookError(
            f"Cannot make {folder}: {error.strerror}. Free the disk, or give another --out."
        ) from error
    return True
