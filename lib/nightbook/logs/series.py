"""The values that a log has under each name, kept in bounded memory, and the curves that they make."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nightbook.store import roles
from nightbook.store.record import Curve

Numbers = NDArray[np.float64]
Indices = NDArray[np.intp]
# What counts the series' lines. `partial` is a progress bar that later lines complete.
Level = Literal["step", "guessed", "epoch", "none", "kpi", "partial"]
ORDER, EPOCH, STEP, VALUE, RANK, ORDINAL = range(6)  # the columns of a series' rows; ORDER is the place in the log
MAX_POINTS = 50_000  # that are kept of a loss; a tenth of that of other series
MAX_SERIES = 60  # losses, and as many of each other sort
POINT = "logged value"  # the unit of a series that nothing counts
_BUCKET = 200  # kept points, beside which a lowest and a highest are kept: too few to change the curve's statistics


class Key(NamedTuple):
    name: str
    level: Level

    @property
    def is_gradient(self) -> bool:
        return roles.of_curve(self.name) == "gradient"

    @property
    def by_bar(self) -> bool:
        """Its lines name no step, so that of a progress bar just before them stands in."""
        return self.level in ("epoch", "none")


def new_rows(count: int) -> Numbers:
    """Points of rank 0, of which nothing else is known yet."""
    rows = np.full((count, 6), math.nan)
    rows[:, RANK] = 0
    return rows


@dataclass
class Series:
    """Past `limit` points it keeps every second one; and always the last, the extremes, and the first NaNs."""

    limit: int
    by_bar: bool = False
    count: int = 0
    last_finite: float | None = None
    rows: Numbers = field(default_factory=lambda: new_rows(0))
    _stride: int = 1

    @property
    def values(self) -> Numbers:
        return self.rows[:, VALUE]

    def add(self, rows: Numbers, *, distinct_steps: bool, redrawn: bool) -> None:
        """`rows` come in the log's order. Of several ranks the first speaks for all, unless another is not finite."""
        rank = (self.rows if self.count else rows)[0, RANK]
        rows = rows[(rows[:, RANK] == rank) | ~np.isfinite(rows[:, VALUE])]
        if self.count:  # the last point may be drawn again
            rows, self.rows, self.count = np.concatenate([self.rows[-1:], rows]), self.rows[:-1], self.count - 1
        if distinct_steps or redrawn:
            rows = _once_a_step(rows, redrawn)
        rows[:, ORDINAL], rows[:, RANK] = np.arange(self.count, self.count + len(rows)), rank
        self.count += len(rows)
        if len(finite := rows[np.isfinite(rows[:, VALUE]), VALUE]):
            self.last_finite = float(finite[-1])
        self.rows = np.concatenate([self.rows, rows])
        while self.count > self.limit * self._stride:
            self._stride *= 2
        if self._stride > 1:
            bad = ~np.isfinite(self.values)
            ordinals = self.rows[:, ORDINAL].astype(np.int64)
            kept = (ordinals % self._stride == 0) | (bad & (bad.cumsum() <= 100))
            kept[-5:] = True
            kept[_extremes(self.values, ordinals // (_BUCKET * self._stride))] = True
            self.rows = self.rows[kept]

    def curve(self) -> tuple[Curve, int]:
        """The curve on one rising count of steps, and how often the run went back.

        Where it resumed, its new points replace the old. Where it began afresh, the curve does too.
        """
        steps, epochs, unit = self._counts()
        values, curve, shift, restarts = self.values.tolist(), Curve(unit=unit), 0, 0
        for index, (step, value) in enumerate(zip(steps, values, strict=True)):
            new_epoch = index and epochs[index] > epochs[index - 1]
            if index and step < steps[index - 1] + new_epoch:
                if not new_epoch and steps[0] < step and not epochs[index] < epochs[index - 1]:
                    while curve.steps and curve.steps[-1] >= step + shift:
                        del curve.steps[-1], curve.values[-1]
                    restarts += 1
                elif not new_epoch and _begins_afresh(curve.values, value):
                    curve, shift, restarts = Curve(unit=unit), 0, restarts + 1
                else:
                    shift = int(curve.steps[-1]) + (step == 0)
            curve.steps.append(step + shift)
            curve.values.append(value)
        return curve, restarts

    def runs_beside(self, loss: "Series") -> bool:
        """Whether its steps are the training's. An evaluation counts its batches while the training stands still."""
        between = np.searchsorted(loss.rows[:, ORDER], self.rows[:, ORDER], side="right")
        theirs = np.concatenate([[0], loss.rows[:, STEP], [math.inf]])
        low, high, own = theirs[between], theirs[between + 1], self.rows[:, STEP]
        astray = (own < low) | ((own > high) & (high >= low))
        return 2 * astray.sum() < len(own)

    def _counts(self) -> tuple[list[int], list[float], str]:
        """The log's own steps where they count, else its epochs where each has one point, else the points' numbers."""
        epochs, steps, plain = self.rows[:, EPOCH], self.rows[:, STEP], [math.nan] * len(self.rows)
        counters = (steps, 1 if self.by_bar else 0.5, epochs.tolist(), "step"), (epochs, 0.8, plain, "epoch")
        for counts, needed, outer, unit in counters:
            usable = (np.abs(counts) < 2**53).all() and (counts == counts.round()).all()
            if usable and (np.diff(counts) > 0).sum() >= needed * (len(counts) - 1):
                return counts.astype(int).tolist(), outer, unit
        return self.rows[:, ORDINAL].astype(int).tolist(), plain, POINT


class AllSeries(dict[Key, Series]):
    """The series of one log. `wanted` are the names that the user asked for, which are kept as a loss is."""

    def __init__(self, wanted: set[str]) -> None:
        self.wanted = wanted
        self.counts_episodes = False
        self._sorts: Counter[object] = Counter()

    def add(self, key: Key, rows: Numbers, *, redrawn: bool = False) -> None:
        if key not in self:
            rank = 0 if key.name in self.wanted else roles.loss_rank(key.name)
            sort = min(rank, 1) if rank is not None else (key.level == "kpi", bool(roles.meaning(key.name)[1]))
            if self._sorts[sort] >= MAX_SERIES:
                return
            self._sorts[sort] += 1
            self[key] = Series(MAX_POINTS if rank == 0 else MAX_POINTS // 10, key.by_bar)
        self[key].add(rows, distinct_steps=key.level == "step", redrawn=redrawn)


def _extremes(values: Numbers, buckets: Indices) -> Indices:
    """The places of the first lowest and the first highest value of each bucket."""
    starts = np.flatnonzero(np.diff(buckets, prepend=-1))
    values, sizes, found = np.ascontiguousarray(values), np.diff(starts, append=len(values)), []
    for extreme in (np.fmin, np.fmax):
        hits = np.append(np.flatnonzero(values == extreme.reduceat(values, starts).repeat(sizes)), len(values) - 1)
        found.append(hits[hits.searchsorted(starts)])
    return np.concatenate(found)


def _once_a_step(rows: Numbers, keep_last: bool) -> Numbers:
    counts, bad = np.nan_to_num(rows[:, [EPOCH, STEP]], nan=-1), ~np.isfinite(rows[:, VALUE])
    group = np.concatenate([[0], (counts[1:] != counts[:-1]).any(1).cumsum()])
    if group[-1] == len(rows) - 1:
        return rows
    order = np.lexsort((-rows[:, ORDER] if keep_last else rows[:, ORDER], ~bad, group))
    return rows[order[np.diff(group[order], prepend=-1) > 0]]


def _begins_afresh(before: list[float], value: float) -> bool:
    """Whether a run whose step went back to its start is a new launch, and not just a new epoch."""
    if not math.isfinite(value) or not math.isfinite(before[-1]):
        return math.isfinite(value)
    end = statistics.median(before[-5:])
    return not 1 / 1.5 < before[0] / (end or math.nan) < 1.5 and abs(value - before[0]) < abs(value - end)
