"""Noticing that a command trains where no probe can be attached, and saying why."""

import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

from nightbook.sandbox.plan import Report
from nightbook.sandbox.programs import is_python
from nightbook.watch.inside.channel import REACHED

_PATIENCE = 15.0  # seconds. Shell scripts call on other Pythons for a moment, as `conda activate` does


class Reach:
    """It is told of the command's processes from time to time. `folder` is the one that they report to."""

    def __init__(self, folder: str) -> None:
        self._mark = os.path.join(folder, REACHED)
        self._marked: set[psutil.Process] = set()
        self._first_seen: dict[psutil.Process, float] = {}
        self._lost = ""  # the Python for which the command must be stopped

    def holds(self, processes: list[psutil.Process]) -> bool:
        """False once a Python without our mark has loaded torch, or has run for long with no marked one beside it.

        One look is not enough: a process loses its mark as it ends, and the list of its memory may then break off.
        """
        for process in set(processes) - self._marked:
            with suppress(psutil.Error, OSError):
                program, mapped = os.readlink(f"/proc/{process.pid}/exe"), _mapped(process)
                if self._mark in mapped:
                    self._marked.add(process)
                elif "libtorch_python" in mapped and process in self._first_seen:
                    self._lost = program
                elif "libtorch_python" in mapped or is_python(program):
                    waited = time.monotonic() - self._first_seen.setdefault(process, time.monotonic())
                    if waited > _PATIENCE and self._marked.isdisjoint(processes):
                        self._lost = program
        return not self._lost

    def problem(self, report: Report, *, failed: bool) -> str:
        """Why the command, which has ended, could not be watched. If it `failed`, its own error says more."""
        if report.launcher:
            return (
                f"It was stopped as it called {report.launcher}. Nightbook cannot reach a Python in a container or on "
                "another node, or protect files from it. Run Nightbook there, on the command that trains. If that "
                "call does no training, leave it out."
            )
        only_others = (report.python_started or self._first_seen) and not os.path.exists(self._mark)
        if not self._lost and (failed or not only_others):
            return ""
        which = f", {self._lost}, and stopped it" if self._lost else ""
        return (
            f"Nightbook could not reach its Python{which}. That happens if the Python is too old (before 3.10), is "
            "started with -I, -E or -S, or has a cleared environment, as under `env -i` or in a container."
        )


def _mapped(process: psutil.Process) -> str:
    return os.fsdecode(Path(f"/proc/{process.pid}/maps").read_bytes())
