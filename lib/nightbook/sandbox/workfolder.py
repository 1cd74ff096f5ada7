"""A working folder of the command's own, for where there is no overlay.

It is a copy, in which a link stands in for each large file and each folder with many files. The folders above it are
there too, mostly as such links, so that `../data` is found. A stand-in is replaced with a copy when it
is about to be changed.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from nightbook.sandbox.plan import Sandbox, inside

_MARK = "/././."  # a stand-in's target begins so, by which it is known wherever it is moved
_LARGEST_COPY = 2**20
# What one step may take: the start, or the replacing of one stand-in.
_COPIES, _COPIED_BYTES, _ENTRIES = 400, 32 * 2**20, 2000
_ENTRIES_ON_DEMAND = 50_000


class WorkFolder:
    def __init__(self, sandbox: Sandbox, home: str) -> None:
        self.path = sandbox.tree + home.rstrip("/")
        self._sandbox = sandbox
        self._too_large: set[str] = set()
        self._copies = self._bytes = 0
        self._home = home
        os.makedirs(self.path)
        room = self._fill(home, self.path, _ENTRIES)
        for above in map(str, Path(home).parents):
            self._fill(above, sandbox.tree + above, room, copies=0)
            room = 0

    def original(self, path: str) -> str:
        """What `path` stands in for; empty if it is no stand-in."""
        with suppress(OSError):
            if inside(path, self._sandbox.tree) and (target := os.readlink(path)).startswith(_MARK):
                return target.removeprefix(_MARK)
        return ""

    def replace(self, stand_in: str, *, content: bool = True, to_work_in: bool = False) -> bool:
        """Put a copy in its place, unless it is a folder of too many files. One `to_work_in` is copied in part."""
        real, draft = self.original(stand_in), os.path.join(self._sandbox.scratch, "copy")
        if os.path.isfile(real):
            if content:
                shutil.copyfile(real, draft)
            else:
                Path(draft).write_bytes(b"")
            shutil.copystat(real, draft)
        elif os.path.isdir(real) and (to_work_in or self._fits(real)):
            os.mkdir(draft)
            self._fill(real, draft, _ENTRIES if to_work_in else _ENTRIES_ON_DEMAND)
            os.unlink(stand_in)
        else:
            return False
        os.rename(draft, stand_in)
        return True

    def _fits(self, real: str) -> bool:
        if real not in self._too_large and self._size(real, _ENTRIES_ON_DEMAND) > _ENTRIES_ON_DEMAND:
            self._too_large.add(real)
        return real not in self._too_large

    def _fill(self, real: str, copy: str, room: int, copies: int = _COPIES) -> int:
        """Copy a folder with up to `room` entries below its own, and give the room that is left.

        Each folder in it is copied whole or not at all, the smallest first: a walk would not follow a link inside one.
        """
        self._copies, self._bytes = copies, _COPIED_BYTES
        folders = self._copy_files(real, copy)
        most = min(room, 10 * room // max(len(folders), 1))  # so that counting many large ones stays quick
        sizes = {entry: self._size(entry.path, most) for entry in folders}
        for entry in sorted(folders, key=lambda entry: (entry.name.startswith("."), sizes[entry], entry.name)):
            if (size := sizes[entry]) <= min(room, most):
                room -= size
                self._copy_folder(entry.path, os.path.join(copy, entry.name))
            else:
                self._link(entry, os.path.join(copy, entry.name))
        return room

    def _copy_folder(self, real: str, copy: str) -> None:
        os.mkdir(copy)
        for entry in self._copy_files(real, copy):
            self._copy_folder(entry.path, os.path.join(copy, entry.name))

    def _copy_files(self, real: str, copy: str) -> list[os.DirEntry[str]]:
        """It gives the folders, which are still to do. Code comes first, since Python follows a link to a script."""
        folders = []
        for entry in sorted(self._entries(real), key=lambda entry: not entry.name.endswith((".py", ".sh"))):
            if self._is_folder(entry):
                folders.append(entry)
            elif not self._copied(entry, place := os.path.join(copy, entry.name)):
                self._link(entry, place)
        return folders

    def _copied(self, entry: os.DirEntry[str], place: str) -> bool:
        with suppress(OSError):
            if self._copies and entry.is_file(follow_symlinks=False):
                if (size := entry.stat().st_size) > min(_LARGEST_COPY, self._bytes):
                    return False
                shutil.copy2(entry, place)
                self._copies, self._bytes = self._copies - 1, self._bytes - size
                return True
        return False

    def _link(self, entry: os.DirEntry[str], place: str) -> None:
        with suppress(FileNotFoundError):
            if entry.is_symlink():
                os.symlink(os.readlink(entry), place)
            else:
                os.symlink(entry.path if self._is_real(entry) else _MARK + entry.path, place)

    def _size(self, real: str, most: int) -> int:
        """The number of entries in and below it, but no more than one over `most`."""
        size, waiting = 1, [real]
        while waiting and size <= most:
            with suppress(OSError), os.scandir(waiting.pop()) as entries:
                for entry in entries:
                    if (size := size + 1) > most:
                        return size
                    if self._is_folder(entry):
                        waiting.append(entry.path)
        return size

    def _is_folder(self, entry: os.DirEntry[str]) -> bool:
        return entry.is_dir(follow_symlinks=False) and not self._is_real(entry)

    def _is_real(self, entry: os.DirEntry[str]) -> bool:
        """Whether the command is meant to reach the folder itself."""
        return entry.path in (*self._sandbox.through, "/dev", "/proc", "/sys")

    def _entries(self, real: str) -> list[os.DirEntry[str]]:
        with suppress(OSError), os.scandir(real) as entries:
            return [
                entry
                for entry in entries
                if not (entry.path == self._sandbox.scratch or inside(self._home, entry.path))
            ]
        return []
