"""Where in the user's code something happens."""

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from nightbook.sandbox.plan import TREE_VARIABLE

_OURS = str(Path(__file__).parents[2])
_NOT_THE_USERS = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "scripts")), _OURS, "<")


def is_users(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS) and "site-packages" not in file and "dist-packages" not in file


def frames() -> Iterator[FrameType]:
    """From the inside out, without our own."""
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return (frame for frame in stack if not frame.f_code.co_filename.startswith(_OURS))


def line() -> str:
    """The user's innermost line, as `train.py:12`. Empty if there is none."""
    for frame in frames():
        file = frame.f_code.co_filename
        if "ipykernel_" in file:
            return f"line {frame.f_lineno} of the cell with {frame.f_code.co_name}".replace("with <module>", "itself")
        if is_users(file):
            tree = os.environ.get(TREE_VARIABLE, "")
            file, here = (os.path.abspath(path).removeprefix(tree) for path in (file, os.curdir))
            near = os.path.relpath(file, here)
            return f"{file if near.startswith('..') else near}:{frame.f_lineno}"
    return ""


def site() -> int:
    """It is the same whenever the program comes here by the same calls."""
    return hash(tuple((frame.f_code.co_filename, frame.f_lineno) for frame in frames()))


def called_by_user() -> bool:
    """Whether the nearest code outside torch is the user's, and not a library's."""
    files = (frame.f_code.co_filename for frame in frames())
    return is_users(next((file for file in files if f"{os.sep}torch{os.sep}" not in file), "<"))
