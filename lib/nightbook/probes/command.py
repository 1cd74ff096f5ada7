"""Replay inside a process of an unchanged command, from its `import torch` to its last step."""

import atexit
import platform
import sys
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
import torch._dynamo  # it would be slow to import under the probes, and would keep their stand-ins
from torch import nn

from nightbook.errors import Unreplayable
from nightbook.machine import packages
from nightbook.probes import conditions, private
from nightbook.probes.calls import OWN_CALLS
from nightbook.probes.observer import Listener, Observer
from nightbook.probes.tracer import Tracer

if TYPE_CHECKING:
    from nightbook.attach.process import Process

_FOREVER = ExitStack()


class _Reporter(Listener):
    """It halts the process where training would go on after the last step, or far into the evaluation after it."""

    def __init__(self, process: "Process", observer: Observer, tracer: Tracer | None) -> None:
        self._process, self._observer, self._tracer = process, observer, tracer
        self._began = 0.0
        self._ranks = 0, 1
        self._last_calls: dict[nn.Module, int] = {}
        self._failure = ""

    def step_begins(self) -> None:
        self._begin()
        if self._observer.steps >= self._process.steps:
            self._process.halt(**self._last_news())

    def model_called(self, model: nn.Module, args: private.Args, kwargs: private.Kwargs) -> None:
        self._begin()
        if self._observer.steps >= self._process.steps and self._ranks[1] == 1:  # other ranks may be waiting
            self._last_calls[model] = self._last_calls.get(model, 0) + 1
            if self._last_calls[model] > OWN_CALLS:
                self._process.halt(**self._last_news())

    def stepped(self, before: object) -> None:
        self._process.tell(**self._news())  # a forked process ends with no further word

    def ended(self) -> None:
        if self._began or self._failure:
            self._process.tell(**self._last_news())

    def failed(self, kind: type[BaseException], error: BaseException, trace: Any) -> None:
        if isinstance(error, Unreplayable):
            self._process.halt(problem=str(error))
        self._failure = conditions.blame(error)
        sys.__excepthook__(kind, error, trace)

    def _begin(self) -> None:
        if not self._began:
            self._began = time.time()
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                self._ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
            self._process.tell(**self._news())

    def _news(self) -> dict[str, Any]:
        trace = self._tracer.trace() if self._tracer else None
        return {"began": self._began, "rank": self._ranks[0], "ranks": self._ranks[1], "trace": trace}

    def _last_news(self) -> dict[str, Any]:
        if self._tracer:
            self._tracer.close()
        loaded = {"python": platform.python_version(), **packages.loaded()}
        return self._news() | {"failure": self._failure, "packages": loaded}


def watch(process: "Process") -> None:
    observer = Observer()
    tracer = _FOREVER.enter_context(conditions.traced(observer, process.jitter_seed)) if process.float64 else None
    if not tracer:
        _FOREVER.enter_context(observer.attached())
    reporter = _Reporter(process, observer, tracer)
    observer.listeners.append(reporter)
    sys.excepthook = reporter.failed
    atexit.register(_FOREVER.close)
    atexit.register(reporter.ended)
