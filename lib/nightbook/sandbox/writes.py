"""Answering the system calls by which a command changes files, where there is no overlay.

Landlock lets it write only in its own folders, and cannot tell a new file from an earlier one. So outside those
folders the keeper makes new files on its behalf, and changes only those.
"""

import ctypes
import errno
import os
import re
import stat
import threading
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from nightbook.sandbox import linux, seccomp
from nightbook.sandbox.plan import Sandbox, Stamps, inside
from nightbook.sandbox.seccomp import Call
from nightbook.sandbox.workfolder import WorkFolder

# What a call does to a path. `describe` is a change of its mode, owner, times or attributes.
Act = Literal["enter", "reach", "write", "describe", "make", "remove", "replace"]
_AT_SYMLINK_FOLLOW, _AT_REMOVEDIR, _MOST_LINKS = 0x400, 0x200, 40


class _Operand(NamedTuple):
    """The positions of a call's arguments that give one path."""

    act: Act
    name: int | None
    folder: int | None = None  # a descriptor. With no name, it is the file itself
    follows: bool = False  # a link at the end of the path
    flags: int | None = None  # which can say otherwise


_OPERANDS: dict[str, tuple[_Operand, ...]] = {
    "chdir": (_Operand("enter", 0, follows=True),),
    **dict.fromkeys(("open", "creat", "truncate"), (_Operand("write", 0, follows=True),)),
    "openat": (_Operand("write", 1, 0, follows=True),),
    **dict.fromkeys(("mkdir", "mknod"), (_Operand("make", 0),)),
    **dict.fromkeys(("mkdirat", "mknodat"), (_Operand("make", 1, 0),)),
    "symlink": (_Operand("make", 1),),
    "symlinkat": (_Operand("make", 2, 1),),
    "link": (_Operand("write", 0), _Operand("make", 1)),  # a file can be written through its second name
    "linkat": (_Operand("write", 1, 0, flags=4), _Operand("make", 3, 2)),
    **dict.fromkeys(("unlink", "rmdir"), (_Operand("remove", 0),)),
    "unlinkat": (_Operand("remove", 1, 0),),
    "rename": (_Operand("remove", 0), _Operand("replace", 1)),
    **dict.fromkeys(("renameat", "renameat2"), (_Operand("remove", 1, 0), _Operand("replace", 3, 2))),
    **dict.fromkeys(
        ("chmod", "chown", "utime", "utimes", "setxattr", "removexattr"), (_Operand("describe", 0, follows=True),)
    ),
    **dict.fromkeys(("lchown", "lsetxattr", "lremovexattr"), (_Operand("describe", 0),)),
    **dict.fromkeys(("fchmod", "fchown", "fsetxattr", "fremovexattr"), (_Operand("describe", None, 0),)),
    **dict.fromkeys(("fchmodat", "futimesat"), (_Operand("describe", 1, 0, follows=True),)),
    **dict.fromkeys(("fchmodat2", "utimensat"), (_Operand("describe", 1, 0, follows=True, flags=3),)),
    "fchownat": (_Operand("describe", 1, 0, follows=True, flags=4),),
}
CALLS = tuple(_OPERANDS)


class Writes:
    def __init__(self, sandbox: Sandbox, folder: WorkFolder, writable: list[str]) -> None:
        self.refused: dict[str, None] = {}
        self._folder, self._writable = folder, writable
        self._made = {path: None for path, stamp in sandbox.left_before.items() if _stamp(path) == stamp}
        self._own = set(map(linux.identity, self._made))

    def answer(self, call: Call) -> None:
        acts = [operand.act for operand in _OPERANDS[call.name]]
        paths = [self._prepared(call, operand) for operand in _OPERANDS[call.name]]
        if None in paths or "enter" in acts or _open_flags(call) & os.O_PATH:
            call.proceed()
            return
        outside = [path for path in paths if path and not self._is_writable(path)]
        if earlier := [path for path in outside if os.path.lexists(path) and not self._is_own(path)]:
            if _is_pipe(earlier[0]) and _open_flags(call):  # opening it waits for its reader
                threading.Thread(target=self._carry_out, args=(call, outside, []), daemon=True).start()
                return
            self.refused[earlier[0]] = None
            call.answer(errno.EACCES)
        elif "describe" in acts or not (outside or len(paths) > 1):  # the first Landlock refused all moves
            call.proceed()
        else:
            self._carry_out(call, list(filter(None, paths)), outside)

    def left(self) -> Stamps:
        """What the command made outside its own folders, and is still there."""
        return {path: _stamp(path) for path in sorted(self._made) if self._is_own(path)}

    def _prepared(self, call: Call, operand: _Operand) -> str | None:
        """The path, with copies in place of the stand-ins on the way. None if the call can change no file there."""
        flags = _open_flags(call)
        if flags & os.O_PATH:  # as `mv` and `cp` open the folder that they will write to
            flags, operand = 0, operand._replace(act="reach")
        makes = operand.act in ("make", "replace") or bool(flags & os.O_CREAT)
        only_makes = operand.act == "make" or bool(flags & os.O_CREAT and flags & os.O_EXCL)
        follows = operand.follows and not (only_makes or flags & os.O_NOFOLLOW)
        if operand.flags is not None and call.arguments[operand.flags] & (
            linux.AT_SYMLINK_NOFOLLOW | _AT_SYMLINK_FOLLOW
        ):
            follows = not follows
        given = _given_path(call, operand)
        while True:
            path, stand_ins = self._resolved(given, call.pid, follows=follows or not _names_it(call, operand))
            if not os.path.isdir(os.path.dirname(path)) or inside(path, "/proc") or inside(path, "/sys"):
                return None
            if (only_makes if os.path.lexists(path) else not makes) or (flags and _holds_no_data(path)):
                return None
            if operand.act == "reach" and not os.path.isdir(path):
                return None
            if self._folder.original(path) and not _only_drops_the_name(call, operand):
                stand_ins.append(path)
            content, enters = not flags & os.O_TRUNC, operand.act == "enter"
            if not (stand_ins and self._folder.replace(stand_ins[0], content=content, to_work_in=enters)):
                return path

    def _resolved(self, given: str, pid: int, *, follows: bool) -> tuple[str, list[str]]:
        """The path without links, as the process `pid` sees it, and the stand-ins that were followed."""
        path, waiting, stand_ins, links = "/", _reversed_names(given), [], 0
        while waiting:
            name = waiting.pop()
            if path == "/proc" and name in ("self", "thread-self"):
                name = str(pid)
            step = os.path.dirname(path) if name == ".." else os.path.join(path, name)
            if not (os.path.islink(step) and (waiting or follows)):
                if waiting and not os.path.isdir(step):
                    raise NotADirectoryError(step)
                path = step
                continue
            target = os.readlink(step)
            if inside(step, "/proc") and not (os.path.isabs(target) and os.path.lexists(target)):
                return step, []  # a pipe, or a file that has no name
            if (links := links + 1) > _MOST_LINKS:
                raise OSError(errno.ELOOP, step)
            if self._folder.original(step):
                stand_ins.append(step)
            path = "/" if os.path.isabs(target) else path
            waiting += _reversed_names(target)
        return path, stand_ins

    def _carry_out(self, call: Call, paths: list[str], outside: list[str]) -> None:
        """Make the same call here, where Landlock does not hold."""
        arguments: list[object] = list(call.arguments)
        for operand, path in zip(_OPERANDS[call.name], paths, strict=True):
            arguments[operand.name or 0] = os.fsencode(path)
        if call.name.startswith("symlink"):
            arguments[0] = os.fsencode(call.text(0))
        flags = _open_flags(call)
        if call.name in seccomp.OPEN_FLAGS_AT and not os.path.lexists(paths[0]):
            arguments[seccomp.OPEN_FLAGS_AT[call.name]] = flags | os.O_EXCL  # another process may make it meanwhile
        try:
            os.umask(_umask(call.pid))
            result = linux.call("syscall", seccomp.NUMBERS[call.name], *arguments)
            for path in filter(os.path.lexists, outside):
                self._adopt(path, from_inside=paths[0] not in outside)
            if flags:
                with open(result, "rb", buffering=0):
                    call.answer_with(result, flags)
            else:
                call.answer()
        except OSError as error:
            call.answer(error.errno or errno.EIO)

    def _adopt(self, path: str, *, from_inside: bool) -> None:
        """A folder that was outside all along may have been given another program's files."""
        contents = () if os.path.islink(path) else os.walk(path)
        below = [os.path.join(parent, name) for parent, folders, files in contents for name in (*folders, *files)]
        self._made |= dict.fromkeys([path, *below])
        self._own.update(map(linux.identity, [path, *below] if from_inside else [path]))

    def _is_own(self, path: str) -> bool:
        return os.path.lexists(path) and linux.identity(path) in self._own

    def _is_writable(self, path: str) -> bool:
        return any(inside(path, folder) for folder in self._writable)


def _given_path(call: Call, operand: _Operand) -> str:
    folder = linux.AT_FDCWD if operand.folder is None else ctypes.c_int(call.arguments[operand.folder]).value
    start = f"/proc/{call.pid}/" + ("cwd" if folder == linux.AT_FDCWD else f"fd/{folder}")
    return os.path.join(start, "" if operand.name is None else call.text(operand.name))


def _names_it(call: Call, operand: _Operand) -> bool:
    """If not, a descriptor is the file."""
    return operand.name is not None and bool(call.text(operand.name))


def _only_drops_the_name(call: Call, operand: _Operand) -> bool:
    """A stand-in can be removed or renamed as it is. Whether a folder is empty shows only in its copy."""
    removes_folder = call.name == "rmdir" or (call.name == "unlinkat" and call.arguments[2] & _AT_REMOVEDIR)
    return operand.act in ("remove", "replace") and not removes_folder


def _open_flags(call: Call) -> int:
    """0 for a call that opens nothing."""
    if call.name == "creat":
        return os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    return ctypes.c_int(call.arguments[seccomp.OPEN_FLAGS_AT[call.name]]).value if "open" in call.name else 0


def _reversed_names(path: str) -> list[str]:
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]


def _holds_no_data(path: str) -> bool:
    """A device or a folder."""
    return os.path.exists(path) and not (os.path.isfile(path) or _is_pipe(path))


def _is_pipe(path: str) -> bool:
    return stat.S_ISFIFO(os.lstat(path).st_mode)


def _umask(pid: int) -> int:
    return int(re.findall(rb"\nUmask:\s*(\d+)", Path(f"/proc/{pid}/status").read_bytes())[0], 8)


def _stamp(path: str) -> list[int]:
    with suppress(OSError):
        found = os.lstat(path)
        return [found.st_ino, found.st_ctime_ns]
    return []
