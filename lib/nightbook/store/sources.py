"""Copies of the source files that runs used, for showing edits. Each is stored by its digest, without secrets."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nightbook.machine.modules import MAX_FILES
from nightbook.store import files, notebooks, secrets
from nightbook.store.history import HISTORY_FILE
from nightbook.store.suite import Suite

FOLDER = ".sources"  # in the folder of the nights, and in baselines/
MAX_BYTES = 2**18  # of a larger file only the digest is kept
DIGEST = re.compile(r"\b[0-9a-f]{20}\b")


@dataclass(frozen=True)
class Sources:
    folder: Path

    @classmethod
    def of_baselines(cls, suite: Suite) -> "Sources":
        return cls(suite.root / "baselines" / FOLDER)

    def keep(self, paths: Iterable[Path], root: Path, known: Mapping[str, str]) -> dict[str, str]:
        """The digests in `known`, and those of the other `paths`, by their names in `root`."""
        code, hide = dict(known), secrets.known()
        for path in paths:
            if (name := path.resolve().relative_to(root.resolve()).as_posix()) not in code and len(code) < MAX_FILES:
                with suppress(OSError):
                    code[name] = self.add(hide(path.read_text(encoding="utf-8-sig", errors="replace")))
        return code

    def keep_notebook(self, suite: Suite, recipe: str) -> dict[str, str]:
        """Only its code counts. Its prose and its outputs change no result."""
        path = suite.notebook(recipe)
        text = secrets.known()(notebooks.code_of(path).by_cell)
        return {path.relative_to(suite.root).as_posix(): self.add(text)}

    def add(self, text: str) -> str:
        content = text.encode(errors="replace")
        path = self.folder / hashlib.sha256(content).hexdigest()[:20]
        if path.exists():
            with suppress(OSError):
                os.utime(path)  # when it was last used
        elif len(content) <= MAX_BYTES:
            files.write_text(path, text)
        return path.name

    def text(self, digest: str) -> str | None:
        with suppress(OSError):
            return (self.folder / digest).read_text("utf-8", "replace") if DIGEST.fullmatch(digest) else None
        return None

    def take(self, other: "Sources", digests: Iterable[str]) -> None:
        for text in filter(None, map(other.text, digests)):
            self.add(text)

    def stored(self) -> list[Path]:
        return [path for path in self.folder.glob("*") if DIGEST.fullmatch(path.name)]


def suite_files(root: Path, out: Path, *, follow_links: bool = False) -> Iterator[Path]:
    """A suite's files in a fixed order, without hidden folders, virtual environments, and results such as `out`."""
    results = out.resolve(), (root / "runs").resolve()
    for place, inner, names in os.walk(root, followlinks=follow_links):
        folder = Path(place)
        circle = folder.is_symlink() and folder.parent.resolve().is_relative_to(folder.resolve())
        if folder != root and (circle or folder.resolve() in results or {"pyvenv.cfg", HISTORY_FILE} & set(names)):
            inner.clear()
            continue
        inner[:] = sorted(name for name in inner if not name.startswith((".", "__pycache__")))
        yield from (folder / name for name in sorted(names))
