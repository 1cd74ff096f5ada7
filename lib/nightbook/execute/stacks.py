"""Where a kernel was when it died or ran out of time, from the stacks that Python's fault handler prints."""

import re
import signal
import time
from contextlib import suppress

import psutil

_ASK = signal.SIGUSR2
PREPARE = f"__import__('faulthandler').register({int(_ASK)}, __import__('sys').__stderr__)"  # for the kernel to run
_THREAD = re.compile(r"most recent call first\):\n((?:  (?:File|<).*\n)+)")
_CELL = re.compile(r'File "[^"]*ipykernel_\d+/\d+\.py"')


def ask(parent: int) -> None:
    """Have the kernel under the process `parent` print its stacks into the job's log."""
    with suppress(psutil.Error):
        for child in psutil.Process(parent).children():
            if "ipykernel_launcher" in child.cmdline():
                child.send_signal(_ASK)
                time.sleep(0.3)


def in_log(text: str) -> str:
    """The frames from the running cell inwards, in the order of a traceback."""
    for frames in reversed(_THREAD.findall(text)):
        lines = frames.splitlines()[::-1]
        if cells := [place for place, line in enumerate(lines) if _CELL.search(line)]:
            stack = "\n".join(_CELL.sub("A cell", line.strip()) for line in lines[cells[0] :])
            return stack.replace("A cell", "This cell", 1)
    return ""
