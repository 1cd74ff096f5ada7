"""The scratch folder of a watched command. It is the only place in which Nightbook deletes for that command."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "nightbook-"  # short, since sockets are made in it, and their paths have at most 107 bytes
_LOCK = "scratch-of-a-watched-command.lock"


@contextmanager
def made() -> Iterator[str]:
    _remove_abandoned()
    folder = os.path.realpath(tempfile.mkdtemp(prefix=_PREFIX))
    try:
        with open(os.path.join(folder, "draft"), "w") as lock:
            with suppress(OSError):  # where there are no locks, it is never taken for abandoned
                fcntl.flock(lock, fcntl.LOCK_EX)
                os.rename(lock.name, os.path.join(folder, _LOCK))
            yield folder
    finally:
        remove(folder)


def remove(folder: str) -> None:
    """It follows no link. The kernel and the command both leave folders that their owner may not enter."""
    for parent, names, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            if not os.path.islink(path):
                with suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned() -> None:
    """One stays where Nightbook and the keeper are killed together, as at a recipe's deadline."""
    with os.scandir(tempfile.gettempdir()) as entries:
        folders = [entry for entry in entries if entry.name.startswith(_PREFIX)]
    for folder in folders:
        with suppress(OSError), Path(folder, _LOCK).open("r+") as lock:
            if not folder.is_symlink() and folder.stat().st_uid == os.geteuid():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove(folder.path)
