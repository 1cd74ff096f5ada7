"""What runs jobs, several at a time where that is safe: this machine, or a cluster."""

import os
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from typing import TypeVar

from nightbook.errors import NightbookError
from nightbook.execute import local
from nightbook.machine import device, environment
from nightbook.store.job import Job
from nightbook.store.record import RunRecord

Result = TypeVar("Result")

_MAX_REPLAYS = 5  # at a time on a CPU; each holds about a gigabyte


class Runner(ABC):
    def __init__(self) -> None:
        self.stop = threading.Event()  # once it is set, jobs end with the error `local.INTERRUPTED`

    @abstractmethod
    def run(self, job: Job, progress: Callable[[str], None]) -> RunRecord: ...

    @abstractmethod
    def slots(self, jobs: Sequence[Job]) -> int:
        """How many of `jobs` may run at a time."""

    def can_share_cpu(self, jobs: Sequence[Job]) -> bool:
        """Whether `jobs` would take turns on one CPU that has the cores for two of them."""
        return False

    def each(self, work: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[tuple[Job, Result]]:
        """Do `work` for each job, and give the results as they come. After a stop, no more is begun."""

        def begin(job: Job) -> list[tuple[Job, Result]]:
            return [] if self.stop.is_set() else [(job, work(job))]

        with ThreadPoolExecutor(max(self.slots(jobs), 1)) as pool:
            try:
                for done in as_completed([pool.submit(begin, job) for job in jobs]):
                    yield from done.result()
            except BaseException:
                self.stop.set()
                raise

    def raise_if_stopped(self) -> None:
        if self.stop.is_set():
            raise NightbookError("Interrupted. What had finished is kept.")

    @contextmanager
    def stopped_by_signals(self) -> Iterator[None]:
        """Ctrl-C, SIGTERM and SIGHUP end the jobs cleanly, and leave time to write their reports."""
        endings = [s for s in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) != signal.SIG_IGN]
        before = {ending: signal.signal(ending, lambda *_: self.stop.set()) for ending in endings}
        try:
            yield
        finally:
            for ending, handler in before.items():
                signal.signal(ending, handler)


class LocalRunner(Runner):
    """Each job has its GPUs to itself. On a CPU, jobs take turns, unless they only replay or are marked to share it."""

    def __init__(self) -> None:
        super().__init__()
        self._gpus = device.visible_gpus()
        self._free = list(self._gpus)
        self._released = threading.Condition()

    def slots(self, jobs: Sequence[Job]) -> int:
        if all(map(self._spreads, jobs)):
            return len(self._gpus)
        if all(job.replay_only for job in jobs):
            return min(environment.cores(), _MAX_REPLAYS)
        # Each keeps all its threads, so that it computes the same numbers as it does alone.
        return 2 if all(job.shares_cpu for job in jobs) else 1

    def can_share_cpu(self, jobs: Sequence[Job]) -> bool:
        on_cpu = all(job.device == "cpu" or (job.device == "auto" and not self._gpus) for job in jobs)
        return on_cpu and environment.cores() > 1 and self.slots(jobs) == 1

    def run(self, job: Job, progress: Callable[[str], None]) -> RunRecord:
        if job.gpus > 1 and job.device != "cpu" and not (self._spreads(job) and job.gpus <= len(self._gpus)):
            free = len(self._gpus) if self._spreads(job) else min(len(self._gpus), 1)
            why = f"It asks for {job.gpus} GPUs, and can have {free}. Lower its gpus, or run it with --device cpu."
            return local.refused(job, why)
        if not self._spreads(job):
            threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")} if job.replay_only else None
            return local.run(job, progress, self.stop, threads)
        with self._taking(job.gpus) as taken:
            # Numbers that the user gave keep their meaning. Ours are the driver's.
            order = {} if "CUDA_VISIBLE_DEVICES" in os.environ else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
            return local.run(job, progress, self.stop, order | {"CUDA_VISIBLE_DEVICES": ",".join(taken)})

    def _spreads(self, job: Job) -> bool:
        return bool(self._gpus) and job.device in ("auto", "cuda")

    @contextmanager
    def _taking(self, count: int) -> Iterator[list[str]]:
        with self._released:
            self._released.wait_for(lambda: len(self._free) >= count)
            taken, self._free = self._free[:count], self._free[count:]
        try:
            yield taken
        finally:
            with self._released:
                self._free += taken
                self._released.notify_all()
