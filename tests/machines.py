"""Run a program as on another machine: `python machines.py TRAITS PROGRAM...`, with traits separated by commas.

user           it is an ordinary user's. Folders that only root may enter are opened on the way to Python and to us
no-namespaces  namespaces are refused, as in Docker
no-landlock    the kernel has no Landlock
no-waiting     no system call can be made to wait for another process, as in an old kernel
"""

import ctypes
import errno
import os
import platform
import struct
import sys
from pathlib import Path

USER = 54321
LIBC = ctypes.CDLL(None, use_errno=True)
ARM = platform.machine() == "aarch64"
REFUSALS = {
    "no-namespaces": (97 if ARM else 272, errno.EPERM),
    "no-landlock": (444, errno.ENOSYS),
    "no-waiting": (277 if ARM else 317, errno.EINVAL),
}


def check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def become_a_user():
    check(LIBC.unshare(0x20000))
    check(LIBC.mount(b"none", b"/", None, 0x44000, None))
    needed = [Path(path).resolve() for path in (sys.executable, sys.prefix, __file__)]
    for folder in sorted({folder for path in needed for folder in path.parents}):
        if not folder.stat().st_mode & 1:
            inside = {entry: os.open(entry, os.O_PATH) for entry in folder.iterdir() if entry.is_dir()}
            check(LIBC.mount(b"tmpfs", bytes(folder), b"tmpfs", 0, b"mode=755"))
            for entry, opened in inside.items():
                if any(path.is_relative_to(entry) for path in needed):
                    entry.mkdir()
                    check(LIBC.mount(f"/proc/self/fd/{opened}".encode(), bytes(entry), None, 0x5000, None))
    os.setgroups([USER + 1])
    os.setgid(USER)
    os.setuid(USER)
    os.environ.update(USER="someone", LOGNAME="someone")


def refuse(call, error):
    lines = [(0x20, 0, 0, 0), (0x15, 0, 1, call), (0x06, 0, 0, 0x50000 | error), (0x06, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in lines))
    check(LIBC.prctl(38, 1, 0, 0, 0))
    check(LIBC.prctl(22, 2, struct.pack("HP", len(lines), ctypes.addressof(code)), 0, 0))


if __name__ == "__main__":
    traits = sys.argv[1].split(",")
    if "user" in traits and not os.geteuid():
        become_a_user()
    for trait in REFUSALS.keys() & traits:
        refuse(*REFUSALS[trait])
    os.execvp(sys.argv[2], sys.argv[2:])
