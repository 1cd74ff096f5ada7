"""Collecting logged values without waiting for the device."""

import math
from bisect import bisect_left
from collections import deque
from typing import Any

from nightbook.errors import UsageError
from nightbook.store.journal import Journal
from nightbook.store.record import Curve


class CurveLog:
    """Fills `curves`. A value on a GPU stays there until `collect`, which copies it without a sync."""

    def __init__(self, curves: dict[str, Curve], journal: Journal | None = None) -> None:
        self._curves, self._journal = curves, journal
        self._new: list[tuple[int, str, Any]] = []
        self._copying: deque[Any] = deque()
        self._shifts: dict[str, int] = {}
        self._stale: set[str] = set()
        self.nonfinite: set[str] = set()  # the curves that have such a value

    def add(self, step: int, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if getattr(value, "is_cuda", False) and value.numel() == 1:
                self._new.append((int(step), name, value.detach().clone()))
            elif self._new or self._copying:  # it keeps its place in the queue
                self._new.append((int(step), name, as_number(name, value)))
            else:
                self._append(int(step), name, as_number(name, value))

    def expect_rerun(self) -> None:
        """A cell may be running again: a curve that now goes back replaces its old points."""
        self.collect(wait=True)
        self._stale = set(self._curves)
        self._shifts.clear()

    def collect(self, *, wait: bool) -> None:
        """Move the values that have reached the host into the curves; with `wait`, all of them."""
        points, self._new = self._new, []
        if self._copying or not all(isinstance(value, float) for _, _, value in points):
            from nightbook.probes.devices import Download

            self._copying.append((points, Download([value for _, _, value in points])))
            points = []
            while self._copying and (wait or self._copying[0][1].ready()):
                sent, download = self._copying.popleft()
                points += [(step, name, value) for (step, name, _), value in zip(sent, download.values(), strict=True)]
        for step, name, value in points:
            self._append(step, name, value)

    def _append(self, step: int, name: str, value: float) -> None:
        curve = self._curves.get(name) or self._curves.setdefault(name, Curve())
        if name in self._stale:
            self._stale.remove(name)
            keep = bisect_left(curve.steps, step)
            del curve.steps[keep:], curve.values[keep:]
            if all(map(math.isfinite, curve.values)):
                self.nonfinite.discard(name)
        if curve.steps and step + self._shifts.get(name, 0) < curve.steps[-1]:  # a counter that restarts each epoch
            self._shifts[name] = curve.steps[-1] + 1 - step
        curve.steps.append(step + self._shifts.get(name, 0))
        curve.values.append(value)
        if self._journal:
            self._journal.add(name, curve.steps[-1], value)
        if not math.isfinite(value):
            self.nonfinite.add(name)


def as_number(name: str, value: Any) -> float:
    """A Python, NumPy or framework scalar as a float."""
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{name} must be one number, not {value!r:.60}. Reduce it first, say with .mean().") from error
