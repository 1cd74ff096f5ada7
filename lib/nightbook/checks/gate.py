"""Screen, then confirm: the rule that quality and speed share."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from nightbook.checks.stats import Noise
from nightbook.store.summary import Outcome

BUDGET = 0.002  # false alarms of one recipe in one night, shared by its gates
SCREEN = 0.02
REPEATS = 3


@dataclass(frozen=True)
class Decision:
    outcome: Outcome
    judged: float  # the run's value, or the mean of the repeats where they decided
    low: float
    high: float
    detectable: float | None
    repeat: bool  # past the screen, and not yet repeated
    repeated: bool


@dataclass(frozen=True)
class Gate:
    """The limits of one number.

    The repeats are held to the whole of `alpha`. They share the baseline's error with the first run, so the screen
    is not counted as further evidence, and the false-alarm rate stays under `alpha` with or without them.
    """

    noise: Noise
    alpha: float
    tolerance: float  # the relative change that is allowed where the noise is not calibrated
    min_change: float = 0.0
    screen: float = SCREEN

    def margin(self, alpha: float, repeats: int = 1) -> float:
        noise = self.noise
        stated = max(noise.margin_for(self.tolerance), noise.extent) or self.tolerance  # a baseline of zeros
        return max(noise.margin(alpha, repeats) if noise.spread else stated, noise.margin_for(self.min_change))

    def decide(self, value: float, repeats: Sequence[float] = (), *, confirmable: bool = True) -> Decision:
        noise = self.noise
        excess, margin, screen = noise.excess(value), self.margin(self.alpha), self.margin(self.screen)
        repeated = bool(repeats) and excess > screen
        outcome: Outcome
        if repeated:
            excesses = [noise.excess(repeat) for repeat in repeats]
            # With no measure of noise, every repeat must agree.
            excess = statistics.fmean(excesses) if noise.spread else min(excesses)
            margin = self.margin(self.alpha, len(repeats))
            outcome = "fail" if excess > margin else "pass"
        elif excess > screen:
            outcome = "fail" if excess > margin else "suspect"
        else:
            outcome = "improved" if excess < -margin else "pass"
        low, high = sorted((noise.at(-margin), noise.at(margin)))
        judged = noise.at(excess) if repeated else value
        repeat = excess > screen and not repeats
        return Decision(outcome, judged, low, high, self._detectable(confirmable), repeat, repeated)

    def _detectable(self, confirmable: bool) -> float | None:
        noise = self.noise
        if confirmable:  # each of two stages misses at most one time in ten
            excess = max(
                noise.detectable(self.margin(self.screen), power=0.9),
                noise.detectable(self.margin(self.alpha, REPEATS), REPEATS, power=0.9),
            )
        else:
            excess = noise.detectable(self.margin(self.alpha))
        change = noise.change(noise.at(excess))
        return None if change is None else abs(change)
