"""Having the kernel refuse every write outside a few folders. See Documentation/userspace-api/landlock.rst in Linux."""

import os
import struct
from collections.abc import Iterable
from contextlib import suppress

from nightbook.sandbox import linux

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # on every architecture
_WRITE_FILE, _REMOVE, _REFER, _TRUNCATE = 1 << 1, 1 << 4 | 1 << 5, 1 << 13, 1 << 14
_MAKE = 1 << 7 | 1 << 8 | 1 << 12  # a folder, a file or a link. Sockets and pipes hold no data, and may be made
SEES_TRUNCATION = 3  # the first version that does


def version() -> int:
    """0 where the kernel has no Landlock."""
    with suppress(OSError):
        return linux.call("syscall", _CREATE_RULESET, None, 0, 1)
    return 0


def confine(writable: Iterable[str]) -> None:
    """From now on this process, and all that it starts, can write only in `writable` and to devices."""
    known = version()
    rights = _WRITE_FILE | _REMOVE | _MAKE | (_REFER if known >= 2 else 0)
    rights |= _TRUNCATE if known >= SEES_TRUNCATION else 0
    ruleset = linux.call("syscall", _CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    for folder in filter(os.path.isdir, [*writable, "/dev", "/proc", "/sys"]):
        opened = os.open(folder, os.O_PATH)
        linux.call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, opened), 0)
        os.close(opened)
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    linux.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
