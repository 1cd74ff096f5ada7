"""Measuring how busy the machine is with other work, without using the framework."""

import hashlib
import statistics
import time
import timeit
from contextlib import suppress

import psutil

from nightbook.machine.facts import Load

_BLOCK = bytes(1 << 20)


class LoadMeter:
    """Times a fixed workload at both ends of a run, and counts the CPU time that others took in between."""

    def __init__(self) -> None:
        self._probe = _probe()
        self._start = time.monotonic()
        self._foreign = _foreign_seconds()

    def read(self) -> Load:
        capacity = (time.monotonic() - self._start) * (psutil.cpu_count() or 1)
        # The counters tick every 10 ms, so a very short run is taken as a second long.
        share = max(_foreign_seconds() - self._foreign, 0) / max(capacity, 1)
        return Load(probe_seconds=round(max(self._probe, _probe()), 6), foreign_share=round(share, 3))


def _probe() -> float:
    return statistics.median(timeit.repeat(lambda: hashlib.blake2b(_BLOCK).digest(), number=4, repeat=5))


def _foreign_seconds() -> float:
    """The machine's busy CPU time so far, less that of this process and its descendants."""
    times = psutil.cpu_times()
    total = sum(getattr(times, name, 0.0) for name in ("user", "nice", "system", "steal"))
    us = psutil.Process()
    for process in [us, *us.children(recursive=True)]:
        with suppress(psutil.Error):
            total -= sum(process.cpu_times()[:4])
    return total
