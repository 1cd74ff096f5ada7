"""Whether a loss rose and stayed up, and where that began."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

Values = NDArray[np.float64]

MIN_POINTS = 8
WIDEST_GUESS = math.log(1000)  # the loss of guessing among the most classes that are common
_LASTING = 10  # points; a rise at the end that is shorter may be a spike
_SMOOTHED = 5


def bounded(values: ArrayLike) -> Values:
    """Huge values are cut down, so that their squares do not overflow."""
    return np.clip(np.asarray(values), -1e150, 1e150)


def onset(values: Values, span: int) -> int | None:
    """The index at which a curve that diverged began to; None if it did not. `span` is the length of a stretch."""
    crossing = _crossing(values, span) if len(values) >= MIN_POINTS else _explosion(values)
    return None if crossing is None else min(crossing, _no_return(values))


def _crossing(values: Values, span: int) -> int | None:
    """Where a curve that ends far above its best stretch last passed that limit."""
    best = min(float(np.quantile(values[i : i + span], 0.75)) for i in range(0, len(values) - span, span))
    best = min(best, float(values[:3].max()))  # a fine-tune can be ruined within its first stretch
    limit = _limit(values, span, best)
    if not len(below := np.flatnonzero(values <= limit)):
        return 0
    # On its lower quartile, so that neither a late spike nor the noise of a loss near zero counts.
    if np.quantile(values[-span:], 0.25) > limit:
        return int(below[below < len(values) - span].max(initial=-1)) + 1
    return int(below[-1]) + 1 if _ends_badly(values, below) else None


def _limit(values: Values, span: int, best: float) -> float:
    """Twice the best level and half way back to the first stretch; or a third of the way back from a clear fall."""
    noise = _noise(values[: 2 * span])
    limit = best + max(abs(best), (float(np.median(values[:span])) - best) / 2, 3 * noise)
    if values[0] > WIDEST_GUESS:  # it began at guessing or worse, and to end half as high again is as far
        limit = min(limit, 1.5 * float(values[0]))
    start = float(np.median(values[: max(len(values) // 100, 3)]))
    if start - best > max(abs(start) / 4, abs(best) / 4, 4 * noise):
        limit = min(limit, best + max((start - best) / 3, abs(best) / 4, 3 * _noise(values[-2 * span :])))
    return limit


def _ends_badly(values: Values, below: NDArray[np.intp]) -> bool:
    """Whether a rise that is too late to fill a stretch is no spike: it is far longer or higher than any before it."""
    before, rise = values[: below[-1] + 1], values[below[-1] + 1 :]
    if not len(rise):
        return False
    longest, highest = int(np.diff(below, prepend=below[0] - 1).max()) - 1, float(np.abs(before).max())
    lasting = len(rise) >= max(_LASTING, 2 * longest, len(values) // 100)
    return lasting or bool(rise[-3:].min() > 5 * highest > 0 and len(rise) >= 3) or bool(rise[-1] > 100 * highest > 0)


def _explosion(values: Values) -> int | None:
    """In a few points only a gross rise tells: the last two are five times the first, and no trifle."""
    high = values > max(5 * abs(values[0]), 1.0)
    return int(np.flatnonzero(~high)[-1]) + 1 if len(values) > 2 and high[-2:].all() else None


def _no_return(values: Values) -> int:
    """The first index from which a curve stays above three times the best level that it had before."""
    padded = np.pad(values, (_SMOOTHED - 1, 0), "edge")
    best = np.minimum.accumulate(np.median(sliding_window_view(padded, _SMOOTHED), axis=1))[:-1]
    least_ahead = np.minimum.accumulate(values[::-1])[::-1][1:]
    return int(np.flatnonzero((best > 0) & (least_ahead > 3 * best)).min(initial=len(values))) + 1


def _noise(values: Values) -> float:
    return float(np.median(np.abs(np.diff(values))))
