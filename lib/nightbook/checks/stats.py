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


@dataclass(frozen=True)
class Noise:
    """The run-to-run noise of one number, on a scale on which higher is worse.

    Losses and times are skewed to the right, so they are judged by their logarithms.
    """

    centre: float  # in the number's own units
    spread: float  # the standard deviation on the judging scale; 0 if there are too few runs or they do not differ
    runs: int
    sign: int  # +1 where lower is better
    logarithmic: bool
    extent: float  # how far the furthest stored run is from the centre, on the judging scale

    @classmethod
    def of(cls, values: Sequence[float], better: Better, *, log: bool = False, calibrate: bool = True) -> "Noise":
        logarithmic = (log or better == "lower") and min(values) > 0
        scaled = [math.log(value) if logarithmic else value for value in values]
        mean = statistics.fmean(scaled)
        spread = statistics.stdev(scaled) if calibrate and len(values) >= MIN_RUNS else 0.0
        distinct = sorted(set(scaled))
        if spread <= _ROUND_OFF * (1 if logarithmic else abs(mean)):
            spread = 0.0
        elif len(distinct) <= len(values) / 2:  # a count, such as errors in 360 images: its noise is at least a step
            spread = max(spread, min(above - below for below, above in pairwise(distinct)) / 2)
        return cls(
            centre=math.exp(mean) if logarithmic else mean,
            spread=spread,
            runs=len(values),
            sign=1 if better == "lower" else -1,
            logarithmic=logarithmic,
            extent=max(abs(value - mean) for value in scaled),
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

    def change(self, value: float) -> float | None:
        """`value` relative to the centre."""
        return (value - self.centre) / abs(self.centre) if self.centre else None

    def margin(self, alpha: float, repeats: int = 1) -> float:
        """The excess that the mean of `repeats` unchanged runs passes with probability `alpha`.

        t(1 - alpha, n - 1) * s * sqrt(1 / repeats + 1 / n), for n stored runs of standard deviation s.
        """
        return student(self.runs - 1, 1 - alpha) * self._error(repeats)

    def detectable(self, margin: float, repeats: int = 1, power: float = POWER) -> float:
        """The true excess that passes `margin` with probability `power`, taking the stored spread as the true one."""
        return margin + statistics.NormalDist().inv_cdf(power) * self._error(repeats)

    def _error(self, repeats: int) -> float:
        return self.spread * math.sqrt(1 / repeats + 1 / self.runs)
