"""The start of each Python process of a probed command: it is seeded, and watched once it imports torch."""

from __future__ import annotations

import atexit
import importlib
import json
import mmap
import os
import random
import re
import signal
import sys
import time
from contextlib import ExitStack, suppress
from itertools import count
from typing import Any, NoReturn

from nightbook.errors import Unreplayable
from nightbook.watch.inside import trackers
from nightbook.watch.inside.imports import when_imported

VARIABLE = "NIGHTBOOK_PROBE"
REACHED = "reached"  # a file that each Python maps into its memory. That shows from outside, and in its forks too
_LAUNCHER = re.compile(r"(^|/)(torchrun|accelerate|deepspeed)$|^torch\.distributed\.(run|launch)$")
_FOREVER = ExitStack()
_MARKS: list[mmap.mmap] = []

News = dict[str, Any]  # from one process


class Process:
    """It tells what its `probe` saw in a file of its own, in `folder`. The probe is replay, audit, same or none."""

    def __init__(
        self, folder: str, parent: int, probe: str, steps: int, jitter_seed: int | None = None, dropout: bool = True
    ) -> None:
        self.folder, self.probe, self.steps, self.jitter_seed, self.dropout = folder, probe, steps, jitter_seed, dropout
        self._parent = parent

    def tell(self, **news: Any) -> None:
        path = os.path.join(self.folder, f"{os.getpid()}.news")
        with open(f"{path}.draft", "w") as draft:
            json.dump({**news, "pid": os.getpid(), "program": sys.argv[0]}, draft)
        os.replace(f"{path}.draft", path)

    def halt(self, **news: Any) -> NoReturn:
        """It waits to be killed. If it ended, other ranks would crash, and a shell would go on to its next command."""
        self.tell(**news, halted=True)
        with suppress(ProcessLookupError):
            while os.path.exists(self.folder):
                os.kill(self._parent, 0)
                time.sleep(0.2)
        os.killpg(0, signal.SIGKILL)  # Nightbook and its keeper are both gone
        os._exit(1)

    def steps_before(self) -> int:
        """For `same`, steps count on from the processes that trained before this one."""
        earlier = [news for news in heard(self.folder) if news.get("rank") == 0] if self.probe == "same" else []
        return sum(news["steps"] for news in earlier if not _is_running(news["pid"]))

    def attach(self, torch: Any) -> None:
        torch.manual_seed(_rank())
        try:
            reporting = importlib.import_module("nightbook.watch.inside.reporter")
            reporter = _FOREVER.enter_context(reporting.attached(self))
        except Exception as error:
            python = ".".join(map(str, sys.version_info[:2]))
            self.halt(
                problem=f"Nightbook cannot attach to torch {torch.__version__} under Python {python} ({error!r}). "
                "It needs NumPy, Python 3.10 and torch 2.11, or later ones."
            )

        def failed(kind: type[BaseException], error: BaseException, trace: Any) -> None:
            if isinstance(error, Unreplayable):
                self.halt(problem=str(error))
            reporter.failure = reporting.conditions.blame(error)
            sys.__excepthook__(kind, error, trace)

        sys.excepthook = failed
        atexit.register(_FOREVER.close)
        atexit.register(reporter.ended)


def heard(folder: str) -> list[News]:
    """What each process has told, in the order in which they began to train."""
    found = []
    for name in os.listdir(folder):
        if name.endswith(".news"):
            with open(os.path.join(folder, name)) as file:
                found.append(json.load(file))
    return sorted(found, key=lambda news: news.get("began", 0))


def _is_running(pid: int) -> bool:
    with suppress(ProcessLookupError):
        os.kill(pid, 0)
        return True
    return False


def begin() -> None:
    process = Process(**json.loads(os.environ[VARIABLE]))
    with open(os.path.join(process.folder, REACHED), "a+b", buffering=0) as mark:
        mark.write(b".")
        _MARKS.append(mmap.mmap(mark.fileno(), 1))
    trackers.silence(process.folder)
    if not any(map(_LAUNCHER.search, getattr(sys, "orig_argv", [])[:3])):
        random.seed(_rank())
        when_imported("numpy.random", _seed_numpy)
        when_imported("torch", process.attach)


def _rank() -> int:
    """Ranks that seed nothing draw other numbers, as they would by themselves."""
    spawned = getattr(sys.modules.get("multiprocessing.process"), "_current_process", None)
    number = re.search(r"-(\d+)$", getattr(spawned, "name", ""))
    return int(os.environ.get("RANK") or (number[1] if number else 0))


def _seed_numpy(module: Any) -> None:
    module.seed(_rank())
    seeds = count(_rank() << 32)

    def entropy(bits: int) -> int:
        """For generators that are given no seed. The probes' own ask too, before they take theirs."""
        return 0 if sys._getframe(1).f_globals.get("__name__", "").startswith("nightbook.") else next(seeds)

    module.bit_generator.randbits = entropy
