"""Small line charts of each metric over the nights, in a box of 100 by 20. Those of a page share their dates."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from nightbook.checks.history.changepoints import local_medians
from nightbook.checks.history.trends import Trend


@dataclass(frozen=True)
class Sparkline:
    trend: Trend
    points: list[tuple[float, float]]
    wild: list[int]  # the nights that are off its scale, and drawn at its edge


def of_trends(trends: Sequence[Trend]) -> tuple[list[Sparkline], list[datetime]]:
    """Each one's line, and the dates of their two ends."""
    if not trends:
        return [], []
    first, last = min(trend.times[0] for trend in trends), max(trend.times[-1] for trend in trends)
    lines = []
    for trend in trends:
        times, (heights, wild) = np.array(trend.times), scaled(trend.series.values)
        across = (times - first) / (last - first) if last > first else np.linspace(0, 1, len(times))
        points = zip((100 * across).round(1).tolist(), (20 - 20 * np.array(heights)).round(1).tolist(), strict=True)
        lines.append(Sparkline(trend, list(points), wild))
    return lines, [datetime.fromtimestamp(end) for end in (first, last)]


def scaled(values: Sequence[float]) -> tuple[list[float], list[int]]:
    """Heights from 0 to 1, and the places of the wild values, which would flatten all others."""
    series = np.clip(values, -1e300, 1e300)
    tame = np.ones(len(series), bool)
    if len(series) >= 5:
        local = local_medians(series)
        reach = max(float(np.ptp(local)), 5 * float(np.quantile(np.abs(series - local), 0.75)))
        tame = np.abs(series - local) <= reach if reach else tame
    low, span = series[tame].min(), np.ptp(series[tame])
    heights = ((series - low) / span).clip(0, 1) if span else 0.5 + np.sign(series - low) / 2
    return heights.tolist(), np.flatnonzero((series < low) | (series > low + span)).tolist()
