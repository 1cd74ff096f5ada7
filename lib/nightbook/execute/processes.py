"""Finding and ending every process of a job.

A kernel and torchrun's workers have sessions of their own, and an orphan has no parent to trace. But each inherits
the job's environment variable.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

import psutil

from nightbook.store.job import Job

MARK_VARIABLE = "NIGHTBOOK_JOB_FOLDER"
ERROR_FILE = ".error"


def descendants(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def kill_marked(job: Job, also: Iterable[psutil.Process] = ()) -> None:
    """Kill all that carry the job's mark, and `also`, but for this process. One may fork meanwhile, so look again."""
    for _ in range(5):
        doomed = {*also, *(p for p in psutil.process_iter() if _is_marked(p, job))}
        doomed = {process for process in doomed if process.pid != os.getpid() and _is_alive(process)}
        if not doomed:
            return
        for process in doomed:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(doomed, timeout=0.2)


def _is_marked(process: psutil.Process, job: Job) -> bool:
    with suppress(psutil.Error, OSError):
        return process.environ().get(MARK_VARIABLE) == str(job.folder)
    return False


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
