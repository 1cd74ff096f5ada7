"""Prediction limits: where a new run of an unchanged recipe should fall."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from nightbook.store.record import Better

MIN_RUNS = 5  # with fewer, Student's limit is too wide to see anything
POWER = 0.8
_ROUND_OFF = 1e-6  # a relative spread below this is no spread


def student(freedom: float, probability: float) -> float:
    """A quantile of Student's t distribution."""
    from scipy import special  # a third of a second, which a kernel under the runner never needs

    return float(special.stdtrit(freedom, probability))


def _past_edge(runs: int) -> int:
    return max((runs + 1) // 11, 1)


def collapsed(values: Sequence[float], better: Better) -> list[int]:
    """The indices of a few runs that are far worse than all others, as when a seed fails to train.

    They are at most three in ten. The gap between them and the rest is over five times the rest's range, and over a
    tenth of the rest's level.
    """
    sign = 1 if better == "lower" else -1
    order = sorted(range(len(values)), key=lambda index: sign * values[index])
    for count in range(3 * len(values) // 10 if len(values) >= MIN_RUNS else 0, 0, -1):
        best, last, first = (values[order[place]] for place in (0, -count - 1, -count))
        # Where the others are all equal, it is a count, and one step is no collapse.
        if abs(first - last) > max(5 * abs(last - best), (0.1 if last != best else 0.5) * abs(last)) > 0:
            return sorted(order[-count:])
    return []


@dataclass(frozen=True)
class Noise:
    """The run-to-run noise of one number, on a scale on which higher is worse.

    Losses and times are skewed to the right, so they are judged by their logarithms. Collapsed runs are left out:
    with them, the spread would hide everything.
    """

    centre: float  # in the number's own units
    spread: float  # the standard deviation on the judging scale; 0 if there are too few runs or they do not differ
    runs: int
    sign: int  # +1 where lower is better
    logarithmic: bool
    extent: float  # how far the furthest stored run is from the centre, on the judging scale
    edge: float  # the excess that one new run in eleven passes, whatever the distribution: that of the worst of ten
    collapses: tuple[float, ...] = ()  # the values that were left out

    @classmethod
    def of(cls, values: Sequence[float], better: Better, *, log: bool = False, calibrate: bool = True) -> "Noise":
        calibrate, sign = calibrate and len(values) >= MIN_RUNS, 1 if better == "lower" else -1
        apart = collapsed(values, better) if calibrate else []
        kept = [value for index, value in enumerate(values) if index not in apart]
        logarithmic = (log or better == "lower") and min(kept) > 0
        scaled = [math.log(value) if logarithmic else value for value in kept]
        mean = statistics.fmean(scaled)
        excesses = sorted(sign * (value - mean) for value in scaled)
        spread = math.hypot(*excesses) / math.sqrt(len(kept) - 1) if calibrate else 0.0
        distinct = sorted(set(scaled))
        if spread <= _ROUND_OFF * (1 if logarithmic else abs(mean)):
            spread = 0.0
        elif len(distinct) <= len(kept) / 2:  # a count, such as errors in 360 images: its noise is at least a step
            spread = max(spread, min(above - below for below, above in pairwise(distinct)) / 2)
        return cls(
            centre=math.exp(mean) if logarithmic else mean,
            spread=spread,
            runs=len(kept),
            sign=sign,
            logarithmic=logarithmic,
            extent=max(map(abs, excesses)),
            edge=excesses[-_past_edge(len(kept))],
            collapses=tuple(values[index] for index in apart),
        )

    def excess(self, value: float) -> float:
        """How much worse than the centre `value` is."""
        if self.logarithmic:
            return self.sign * math.log(max(value / self.centre, 1e-300))
        return self.sign * (value - self.centre)

    def at(self, excess: float) -> float:
        """The value that is `excess` worse than the centre."""
        if self.logarithmic:
            return self.centre * math.exp(min(self.sign * excess, 700))
        return self.centre + self.sign * excess

    def margin_for(self, change: float) -> float:
        """The excess that a relative `change` amounts to."""
        return math.log1p(change) if self.logarithmic else change * abs(self.centre)

    def change_of(self, excess: float) -> float:
        """The size of the relative change that `excess` amounts to."""
        change = self.change(self.at(excess))
        return math.inf if change is None else abs(change)

    def change(self, value: float) -> float | None:
        """`value` relative to the centre."""
        return (value - self.centre) / abs(self.centre) if self.centre else None

    def margin(self, alpha: float, repeats: int = 1) -> float:
        """The excess that the mean of `repeats` unchanged runs passes with probability `alpha`.

        t(1 - alpha, n - 1) * s * sqrt(1 / repeats + 1 / n), for n stored runs of standard deviation s.
        """
        return student(self.runs - 1, 1 - alpha) * self._error(repeats)

    def chance_of(self, bad: int, repeats: int) -> float:
        """That an unchanged run, and at least `bad` of its `repeats`, are past `edge`. It holds for any distribution.

        With r of n stored runs at or past the edge, the share of all runs that are is Beta(r, n + 1 - r), and the
        count is beta-binomial.
        """
        past = _past_edge(self.runs) + len(self.collapses)
        within = self.runs + len(self.collapses) + 1 - past

        def ways(new_past: int, new_within: int) -> int:
            return math.perm(past + new_past - 1, new_past) * math.perm(within + new_within - 1, new_within)

        orders = sum(math.comb(repeats, count) * ways(count + 1, repeats - count) for count in range(bad, repeats + 1))
        return orders / math.perm(past + within + repeats, repeats + 1)

    def detectable(self, margin: float, repeats: int = 1, power: float = POWER) -> float:
        """The true excess that passes `margin` with probability `power`, taking the stored spread as the true one."""
        return margin + statistics.NormalDist().inv_cdf(power) * self._error(repeats)

    def _error(self, repeats: int) -> float:
        return self.spread * math.sqrt(1 / repeats + 1 / self.runs)
