"""The history as trends: each metric's recent values, its change points, and what changed on those nights."""

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from nightbook.checks import changepoints
from nightbook.checks.changes import between
from nightbook.checks.wording import number, percent
from nightbook.store.history import Entry, Series

NIGHTS = 365


@dataclass(frozen=True)
class Shift:
    index: int  # in the series
    night: str
    before: float  # the median of each level
    after: float
    changed: list[str]

    def __str__(self) -> str:
        size = (
            f" ({'+' if self.after > self.before else '-'}{percent(self.after / self.before - 1)})"
            if self.before
            else ""
        )
        cause = "; ".join(self.changed) or "nothing that is recorded"
        return f"{self.night}: {number(self.before)} to {number(self.after)}{size}. Changed that night: {cause}."


@dataclass(frozen=True)
class Trend:
    series: Series
    shifts: list[Shift]


def trends(metrics: Iterable[Series], entries: Mapping[int, Entry]) -> list[Trend]:
    """Those that changed most recently come first, then those that gate. `entries` has the runs of the series."""
    found = []
    for series in metrics:
        points = changepoints.find(series.values)
        edges, shifts = [0, *points, len(series.values)], []
        for start, index, end in zip(edges, points, edges[2:], strict=False):
            eve, night = entries[series.runs[index - 1]], entries[series.runs[index]]
            before, after = statistics.median(series.values[start:index]), statistics.median(series.values[index:end])
            shifts.append(Shift(index, night.night, before, after, between(eve.facts, night.facts)))
        found.append(Trend(series, shifts))
    return sorted(found, key=_rank, reverse=True)


def _rank(trend: Trend) -> tuple[int, bool, bool]:
    series = trend.series
    return series.runs[trend.shifts[-1].index] if trend.shifts else 0, not series.partial, series.gated
