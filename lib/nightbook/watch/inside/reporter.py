"""Attaching a probe to one process of a training, and telling what it saw, up to the last step."""

import platform
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, Protocol

import torch._dynamo  # noqa: F401  (it would be slow to import under the probes, and would keep their stand-ins)
from torch import nn

from nightbook.machine import packages
from nightbook.probes.audit import Auditor
from nightbook.probes.float64 import conditions
from nightbook.probes.observe import private
from nightbook.probes.observe.observer import Listener, Observer, place_among_ranks
from nightbook.probes.replay.model_calls import OWN_CALLS
from nightbook.probes.replay.same_tracer import Side

if TYPE_CHECKING:
    from nightbook.watch.inside.process import Process

_MOST_PASSES = 1024  # backward passes, after which no step is waited for


class Probe(Protocol):
    def close(self) -> None:
        """No more steps will come."""

    def report(self) -> dict[str, Any]:
        """What it has seen so far, as plain data."""


class Reporter(Listener):
    """It halts the process where training would go on after the last step, or far into the evaluation after it."""

    def __init__(self, process: "Process", observer: Observer, probe: Probe | None) -> None:
        self._process, self._observer, self.probe = process, observer, probe
        self.failure = ""
        self._began = 0.0
        self._ranks, self._steps, self._passes = (0, 1), process.steps, 0
        self._last_calls: dict[nn.Module, int] = {}

    def step_begins(self) -> None:
        self._begin()
        if self._observer.steps >= self._steps:
            self._process.halt(**self._last_news())

    def model_called(self, model: nn.Module, args: private.Args, kwargs: private.Kwargs) -> None:
        self._begin()
        if self._observer.steps >= self._steps and self._ranks[1] == 1:  # other ranks may be waiting
            self._last_calls[model] = self._last_calls.get(model, 0) + 1
            if self._last_calls[model] > OWN_CALLS:
                self._process.halt(**self._last_news())

    def backward_ended(self, scale: float) -> None:
        self._passes += 1
        if self._passes >= _MOST_PASSES:
            self._process.halt(**self._last_news())

    def step_counted(self) -> None:
        self._passes = 0
        self._process.tell(**self._news())  # a forked process ends with no further word

    def ended(self, *, always: bool = False) -> None:
        if self._began or self.failure or always:
            self._process.tell(**self._last_news())

    def _begin(self) -> None:
        if not self._began:
            self._began, self._ranks = time.time(), place_among_ranks()
            self._steps -= self._process.steps_before()
            self._process.tell(**self._news())

    def _news(self) -> dict[str, Any]:
        report = self.probe.report() if self.probe else None
        rank, ranks = self._ranks
        return {"began": self._began, "rank": rank, "ranks": ranks, "steps": self._observer.steps, "report": report}

    def _last_news(self) -> dict[str, Any]:
        if self.probe:
            self.probe.close()
        loaded = {"python": platform.python_version(), **packages.loaded()}
        return self._news() | {"failure": self.failure, "packages": loaded}


@contextmanager
def attached(process: "Process") -> Iterator[Reporter]:
    observer = Observer(light=process.probe in ("audit", "none"))
    probe: AbstractContextManager[Probe | None]
    if process.probe == "replay":
        probe = conditions.traced(observer, process.jitter_seed)
    elif process.probe == "same":
        probe = Side(observer).attached(process.jitter_seed, dropout=process.dropout)
    else:
        probe = Auditor(observer).attached() if process.probe == "audit" else observer.attached()
    with probe as found:
        observer.listeners.append(reporter := Reporter(process, observer, found))
        yield reporter
