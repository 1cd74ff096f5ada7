"""System calls that Python's `os` lacks."""

import ctypes
import errno
import os
import sys

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.syscall.restype = ctypes.c_long

AT_FDCWD, AT_SYMLINK_NOFOLLOW = -100, 0x100
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 1, 36, 38


def call(function: str, *arguments: object) -> int:
    """Call a function of the C library. If it fails or is missing, that is an `OSError`."""
    if sys.platform != "linux" or not hasattr(_LIBC, function):
        raise OSError(errno.ENOSYS, f"This system has no {function}")
    words = (ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments)
    if (result := getattr(_LIBC, function)(*words)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)


def identity(path: str) -> bytes:
    """It tells a file from all others, also from a later one that is given its inode's number."""
    found = ctypes.create_string_buffer(256)  # struct statx
    call("statx", AT_FDCWD, os.fsencode(path), AT_SYMLINK_NOFOLLOW, 0x900, found)  # STATX_INO | STATX_BTIME
    inode, birth, device = found.raw[32:40], found.raw[80:92], found.raw[136:144]
    return device + inode + birth
