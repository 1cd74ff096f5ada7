"""Finding and ending every process that a command started.

A kernel and torchrun's workers have sessions of their own, and an orphan has no parent to trace. But each inherits
an environment variable, its mark.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress

import psutil


def mark_of(key: object) -> str:
    """The variable to set for the processes that belong to `key`. A process can carry several."""
    return f"NIGHTBOOK_MARK_{hashlib.sha256(os.fsencode(str(key))).hexdigest()[:16]}"


def descendants(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def kill_marked(mark: str, also: Iterable[psutil.Process] = ()) -> None:
    """Kill all that carry `mark`, and `also`, but for this process. One may fork meanwhile, so look again."""
    for _ in range(10):
        doomed = {*also, *(process for process in psutil.process_iter() if _is_marked(process, mark))}
        doomed = {process for process in doomed if process.pid != os.getpid() and _is_alive(process)}
        if not doomed:
            return
        for process in doomed:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(doomed, timeout=0.1)


def _is_marked(process: psutil.Process, mark: str) -> bool:
    with suppress(psutil.Error, OSError):
        return mark in process.environ()
    return False


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
