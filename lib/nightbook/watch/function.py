"""Running a function of this process with a probe attached."""

import gc
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from nightbook.errors import Unreplayable
from nightbook.probes.float64 import conditions, randomness
from nightbook.probes.replay import same_tracer
from nightbook.watch.inside import process
from nightbook.watch.inside.process import News, Process
from nightbook.watch.inside.reporter import attached
from nightbook.watch.training import Training, all_halted

_PATIENCE = 10.0  # seconds for a function's other ranks to come as far as this one
_STOP = signal.SIGURG  # which a process ignores unless it asks for it


class _Enough(BaseException):
    pass


class _ThisProcess(Process):
    """The ranks that a function forks halt together, and end. The function may be one of them, or wait for them."""

    def halt(self, **news: Any) -> NoReturn:
        self.tell(**news, halted=True)
        deadline, forked = time.monotonic() + _PATIENCE, os.getpid() != self._parent
        while not all_halted(heard := process.heard(self.folder)) and time.monotonic() < deadline:
            if not (forked or multiprocessing.active_children()):
                break
            time.sleep(0.01)
        if not forked:
            _end_ranks(heard)
            raise _Enough
        if not news.get("rank") and all(other["pid"] != self._parent for other in heard):
            os.kill(self._parent, _STOP)
        os._exit(0)


def _end_ranks(heard: list[News]) -> None:
    for child in multiprocessing.active_children():
        if any(news["pid"] == child.pid for news in heard):
            child.kill()
            child.join()


@contextmanager
def _stoppable() -> Iterator[None]:
    def stop(*details: object) -> NoReturn:
        raise _Enough

    with ExitStack() as stack, suppress(_Enough):
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, _STOP, signal.signal(_STOP, stop))
        yield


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
                with _stoppable(), randomness.seeded(0), attached(own) as reporter:
                    result = self.function()
                    if isinstance(reporter.probe, same_tracer.Side):
                        reporter.probe.returned(result)
                    reporter.ended(always=True)
            finally:
                _end_ranks(heard := process.heard(scratch))
        if multiprocessing.active_children():  # a loader's workers end with its iterator, which a traceback may hold
            gc.collect()
        return heard
