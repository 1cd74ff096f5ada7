"""Running a function of this process with a probe attached."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from nightbook.api.watching import Training, all_halted
from nightbook.attach import process
from nightbook.attach.process import News, Process
from nightbook.errors import Unreplayable
from nightbook.probes import conditions, randomness, reporting, sides

_PATIENCE = 10.0  # seconds for a function's other ranks to come as far as this one


class _Enough(BaseException):
    pass


class _ThisProcess(Process):
    """The ranks that a function forks halt as a command's do."""

    def halt(self, **news: Any) -> NoReturn:
        if os.getpid() != self._parent:
            super().halt(**news)
        self.tell(**news, halted=True)
        deadline = time.monotonic() + _PATIENCE
        while not all_halted(process.heard(self.folder)) and time.monotonic() < deadline:
            if not multiprocessing.active_children():
                break
            time.sleep(0.01)
        raise _Enough


@dataclass
class Function(Training):
    """It runs in this process, with seed 0, and leaves the random generators as they were."""

    function: Callable[[], object]
    noun = "function"

    def watch(self, probe: str, steps: int, **settings: Any) -> list[News]:
        try:
            return self._run(probe=probe, steps=steps, **settings)
        except Unreplayable:
            raise
        except Exception as error:
            audited = f"It runs as it is written, but under the audit it raises {error!r}."
            failure = audited if probe == "audit" else conditions.blame(error)
        self._run(probe="none", steps=steps)
        raise Unreplayable(failure)

    def _run(self, **settings: Any) -> list[News]:
        with tempfile.TemporaryDirectory(prefix="probe-") as scratch:
            try:
                own = _ThisProcess(scratch, os.getpid(), **settings)
                with suppress(_Enough), randomness.seeded(0), reporting.attached(own) as reporter:
                    result = self.function()
                    if isinstance(reporter.probe, sides.Side):
                        reporter.probe.returned(result)
                    reporter.ended(always=True)
            finally:
                heard = process.heard(scratch)
                for child in multiprocessing.active_children():
                    if any(news["pid"] == child.pid for news in heard):
                        child.kill()
                        child.join()
        return heard
