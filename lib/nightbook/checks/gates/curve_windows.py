"""A curve as the means of a few stretches of steps, called windows. Single steps are too noisy to store."""

import math
import statistics
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from nightbook.store.record import Curve, Step

WINDOWS = 6


def window_edges(curves: Sequence[Curve]) -> list[Step]:
    """Edges that split the shortest of `curves` evenly. Window i holds the steps from edge i up to edge i + 1."""
    steps = sorted(set(min(curves, key=lambda curve: curve.steps[-1]).steps))
    count = min(WINDOWS, len(steps))
    whole = len(steps) == 1 or all(isinstance(step, int) for step in steps)
    beyond = steps[-1] + (1 if whole else (steps[-1] - steps[-2]) / 2)
    return [*(steps[len(steps) * i // count] for i in range(count)), beyond]


def last_step(edges: Sequence[Step], window: int) -> Step:
    """Where a window ends, for a reader: whole steps stop short of the next edge."""
    return edges[window + 1] - all(isinstance(edge, int) for edge in edges)


def window_means(curve: Curve, edges: Sequence[Step]) -> list[float | None]:
    """The mean of each window. None where the curve has no point, is not finite, or ends in the window's first half."""
    means: list[float | None] = []
    for window, (start, end) in enumerate(pairwise(edges)):
        values = [value for step, value in zip(curve.steps, curve.values, strict=True) if start <= step < end]
        covered = values and curve.steps[-1] >= start + (last_step(edges, window) - start) // 2
        means.append(statistics.fmean(values) if covered and all(map(math.isfinite, values)) else None)
    return means


def reach(curve: Curve) -> Step:
    """How far a curve got. Where many points share a step, such as an epoch, the last step may be only partly done."""
    steps = curve.steps
    last = bisect_left(steps, steps[-1])
    if not last:
        return steps[-1]
    done = (len(steps) - last) / (last - bisect_left(steps, steps[last - 1]))
    return steps[-1] if done >= 1 else steps[-1] - (1 - done) * (steps[-1] - steps[last - 1])
