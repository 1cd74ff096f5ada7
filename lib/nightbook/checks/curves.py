"""Curves as a few window means. Single steps are neither independent nor worth storing."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise

from nightbook.store.record import Curve

WINDOWS = 6


def window_edges(curves: Sequence[Curve]) -> list[int]:
    """Edges that split the shortest of `curves` evenly. Window i holds the steps from edge i up to edge i + 1."""
    steps = min(curves, key=lambda curve: curve.steps[-1]).steps
    count = min(WINDOWS, len(steps))
    return [*(steps[len(steps) * i // count] for i in range(count)), steps[-1] + 1]


def window_means(curve: Curve, edges: Sequence[int]) -> list[float | None]:
    """The mean of each window. None where the curve is not finite, or ends before the window does."""
    means: list[float | None] = []
    for start, end in pairwise(edges):
        values = [value for step, value in zip(curve.steps, curve.values, strict=True) if start <= step < end]
        whole = values and curve.steps[-1] >= end - 1 and all(map(math.isfinite, values))
        means.append(statistics.fmean(values) if whole else None)
    return means
