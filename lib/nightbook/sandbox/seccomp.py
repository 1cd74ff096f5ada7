"""Making some of a command's system calls wait for the keeper's answer. See seccomp_unotify(2)."""

import ctypes
import fcntl
import os
import platform
import re
import struct
from collections.abc import Collection
from contextlib import suppress

from nightbook.sandbox import linux

# The calls' numbers on x86-64 and on ARM64, which lacks the older ones.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "chdir": (80, 49), "chmod": (90, None), "chown": (92, None), "creat": (85, None), "execve": (59, 221),
    "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452), "fchown": (93, 55), "fchownat": (260, 54),
    "fremovexattr": (199, 16), "fsetxattr": (190, 7), "futimesat": (261, None), "lchown": (94, None),
    "link": (86, None), "linkat": (265, 37), "lremovexattr": (198, 15), "lsetxattr": (189, 6), "mkdir": (83, None),
    "mkdirat": (258, 34), "mknod": (133, None), "mknodat": (259, 33), "open": (2, None), "openat": (257, 56),
    "removexattr": (197, 14), "rename": (82, None), "renameat": (264, 38), "renameat2": (316, 276),
    "rmdir": (84, None), "seccomp": (317, 277), "set_tid_address": (218, 96), "setxattr": (188, 5),
    "symlink": (88, None), "symlinkat": (266, 36), "truncate": (76, 45), "unlink": (87, None), "unlinkat": (263, 35),
    "utime": (132, None), "utimensat": (280, 88), "utimes": (235, None),
}  # fmt: skip
_COLUMN, _ARCHITECTURE = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}.get(platform.machine(), (0, 0))
NUMBERS = {name: number for name, both in _NUMBERS.items() if (number := both[_COLUMN]) is not None}
_NAMES = {number: name for name, number in NUMBERS.items()}
OPEN_FLAGS_AT = {"open": 1, "openat": 2}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | getattr(os, "O_PATH", 0)

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _ASK = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, 0x7FC00000)
_NO_SLOWDOWN, _NEW_LISTENER, _NOT_INTERRUPTED = 4, 8, 32
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_CALL = struct.Struct("QIIiIQ6q")
_OLDEST_KERNEL = (5, 14)  # that hands over a descriptor and answers in one step


def ask_keeper_about(names: Collection[str]) -> int | None:
    """The descriptor at which those calls of this process and its children wait. None if the kernel cannot do that.

    A file that is opened only for reading never waits.
    """
    if not _ARCHITECTURE or tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < _OLDEST_KERNEL:
        return None
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURE), _ALLOW, (_LOAD, 0, 0, 0)]
    for name in sorted(NUMBERS.keys() & set(names)):
        then = [_ASK]
        if name in OPEN_FLAGS_AT:
            then = [(_LOAD, 0, 0, 16 + 8 * OPEN_FLAGS_AT[name]), (_IF_ANY_BIT, 0, 1, _WRITING), _ASK, _ALLOW]
        program += [(_IF_EQUAL, 0, len(then), NUMBERS[name]), *then]
    program.append(_ALLOW)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    for newer in (_NOT_INTERRUPTED, 0):
        with suppress(OSError):
            linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
            return linux.call("syscall", NUMBERS["seccomp"], 1, _NO_SLOWDOWN | _NEW_LISTENER | newer, described)
    return None


class Call:
    """The next system call that waits at `listener`. Its process may be killed meanwhile, and then needs no answer."""

    def __init__(self, listener: int) -> None:
        received = bytearray(_CALL.size)
        fcntl.ioctl(listener, _RECEIVE, received)
        self._listener = listener
        self._id, self.pid, _, number, _, _, *self.arguments = _CALL.unpack(received)
        self.name = _NAMES[number]

    def text(self, position: int) -> str:
        """The string that an argument points to; empty for a null pointer."""
        if not (address := self.arguments[position]):
            return ""
        with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as memory:
            return os.fsdecode(os.pread(memory.fileno(), 4096, address).partition(b"\0")[0])

    def proceed(self) -> None:
        """The kernel carries it out as if nobody had been asked."""
        self._send(_SEND, struct.pack("QqiI", self._id, 0, 0, 1))

    def answer(self, error: int = 0) -> None:
        self._send(_SEND, struct.pack("QqiI", self._id, 0, -error, 0))

    def answer_with(self, descriptor: int, flags: int) -> None:
        """It returns its own copy of our `descriptor`."""
        request = struct.pack("Q4I", self._id, 2, descriptor, 0, flags & os.O_CLOEXEC)
        fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, request)

    def _send(self, request: int, content: bytes) -> None:
        with suppress(FileNotFoundError):
            fcntl.ioctl(self._listener, request, content)
