"""Where a metric's level changed over the nights. The search is ruptures' PELT."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

MIN_NIGHTS = 3  # on each side of a change
PENALTY = 4.0  # times the noise's variance and log(nights)
MIN_STEP = 0.75  # in standard deviations of the noise
_RESOLUTION = 1e-4  # of the level: the least noise that is assumed
_WINDOW = 5


def find(values: Sequence[float]) -> list[int]:
    """The index of the first value of each new level."""
    if len(values) < 2 * MIN_NIGHTS or min(values) == max(values):
        return []
    from ruptures import KernelCPD

    series = np.array(values, float)
    local = local_medians(series)  # a bad night or two is no new level
    span = float(np.ptp(local) or np.ptp(series))
    noise = max(_noise(series), _RESOLUTION * float(np.median(np.abs(series))), 1e-6 * span)
    scaled = ((series - local).clip(-3 * noise, 3 * noise) + local - np.median(series)) / noise
    search = KernelCPD("linear", min_size=MIN_NIGHTS).fit(scaled)
    points = search.predict(pen=PENALTY * math.log(len(series)))[:-1]
    return _large_steps(scaled, [int(point) for point in points])


def local_medians(series: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each night, the median of the five nights around it."""
    return np.median(sliding_window_view(np.pad(series, _WINDOW // 2, "reflect"), _WINDOW), axis=1)


def _noise(series: NDArray[np.float64]) -> float:
    """The standard deviation within a level, from differences between nights, less the largest tenth of them."""
    gaps = np.sort(np.abs(np.diff(series)))
    return float(gaps[: len(gaps) - math.ceil(len(gaps) / 10)].mean()) / 0.93  # which is 1 for normal noise


def _large_steps(scaled: NDArray[np.float64], points: list[int]) -> list[int]:
    """Real noise wanders, which a long series shows as many small steps. Merge those, smallest first."""
    while points:
        levels = [scaled[start:end].mean() for start, end in pairwise([0, *points, len(scaled)])]
        steps = np.abs(np.diff(levels))
        if steps.min() >= MIN_STEP:
            break
        del points[int(steps.argmin())]
    return points
