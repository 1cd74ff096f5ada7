"""A digest of each recipe's code and packages. A resumed night keeps a verdict only if its digest is the same."""

import hashlib
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from nightbook.machine.commits import commits
from nightbook.store.sources import suite_files
from nightbook.store.suite import Suite

_CODE = {
    ".py", ".pyx", ".sh", ".bash", ".yaml", ".yml", ".toml", ".json", ".cfg", ".ini", ".gin", ".c", ".cc", ".cpp", ".h",
    ".hpp", ".cu", ".cuh", ".so", ".ipynb",
}  # fmt: skip
_LARGE = 2**20  # bytes; a larger file goes by its size and time


def of_recipes(suite: Suite, out: Path, recipes: Iterable[str]) -> dict[str, str]:
    """Of each one's notebook, profiles and baselines, the suite's other code and settings, and the packages."""
    own = {name: hashlib.sha256() for name in recipes}
    installed = sorted(path.name for folder in sys.path for path in Path(folder).glob("*.dist-info"))
    checkouts = {name: commit for name, commit in commits(suite.root).items() if name != "suite"}
    shared = hashlib.sha256(repr((installed, checkouts)).encode())
    known = {suite.notebook(name) for name in suite.recipes()}
    names = {path.stem for path in known}
    for path in suite_files(suite.root, out):
        if path.suffix not in _CODE:
            continue
        owner = path.stem if path in known else _owner(path.relative_to(suite.root), names)
        with suppress(OSError):  # a dangling link
            status = path.stat()
            content = path.read_bytes() if status.st_size < _LARGE else b"%d %d" % (status.st_size, status.st_mtime_ns)
            if owner is None or owner in own:
                (own[owner] if owner else shared).update(os.fsencode(path.relative_to(suite.root)) + b"\0" + content)
    return {name: f"{shared.hexdigest()[:12]}-{digest.hexdigest()[:12]}" for name, digest in own.items()}


def _owner(path: Path, recipes: set[str]) -> str | None:
    """The recipe that a file belongs to; None if any may use it."""
    if path.parts[0] == "baselines":
        return path.parts[1]
    return path.stem if path.parts[0] == "notebooks" and path.stem in recipes and path.suffix != ".py" else None
