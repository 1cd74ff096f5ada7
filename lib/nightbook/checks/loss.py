"""What a loss curve says about a training run, with no baseline."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from nightbook.checks.wording import number
from nightbook.store.record import Curve

MIN_POINTS = 8
_COMMON_CLASS_COUNTS = (2, 10, 100, 1000)
_WIDEST_GUESS = math.log(_COMMON_CLASS_COUNTS[-1])


@dataclass(frozen=True)
class Diagnosis:
    verdict: Literal["healthy", "nonfinite", "diverged", "not_learning"]
    message: str
    first_bad_step: int | None = None


def diagnose(name: str, curve: Curve, chance: float | None = None) -> Diagnosis:
    """Judge a loss curve. `chance` is the loss of guessing, where it is known."""
    if found := nonfinite(name, curve):
        return found
    values = np.array(curve.values).clip(-1e150, 1e150)
    span = max(len(values) // 10, min(4, len(values) // 2), 1)
    course = f"{name} went from {number(float(np.median(values[:span])))} to {number(float(np.median(values[-span:])))}"
    if "perplexity" in name and values.min() > 0:
        values = np.log(values)
    enough = len(values) >= MIN_POINTS
    if (index := _divergence(values, span) if enough else _explosion(values)) is not None:
        step = curve.steps[index]
        best, last = number(min(curve.values[: max(index, 1)])), number(curve.values[-1])
        message = f"{name} rose at step {step} and did not come back: it was as low as {best}, and ends at {last}."
        message += " Look at the learning rate and the data."
        return Diagnosis("diverged", message, step)
    if (enough and _is_guessing(values, span, chance, curve.steps)) or _is_frozen(values, chance):
        guess = f" ({number(chance)})" if chance else ""
        message = f"{course}, no better than guessing{guess}. Look at the learning rate, gradients and labels."
        return Diagnosis("not_learning", message)
    return Diagnosis("healthy", f"{course}.")


def stuck_gradient(name: str, curve: Curve) -> Diagnosis | None:
    """A gradient norm that stays NaN. An odd one, or an infinite one, is routine under loss scaling."""
    start = max((index + 1 for index, value in enumerate(curve.values) if not math.isnan(value)), default=0)
    if len(curve.values) - start < MIN_POINTS:
        return None
    return Diagnosis("nonfinite", f"{name} is nan from step {curve.steps[start]} to the end.", curve.steps[start])


def nonfinite(name: str, curve: Curve) -> Diagnosis | None:
    """The first value that is not finite, and the spike before it."""
    index = next((i for i, value in enumerate(curve.values) if not math.isfinite(value)), None)
    if index is None:
        return None
    message = f"{name} is {curve.values[index]} at step {curve.steps[index]}."
    for i in range(max(index - 5, 1), index):
        usual = float(np.median(curve.values[max(i - 10, 0) : i]))
        if curve.values[i] > 1.4 * usual > 0:
            message += f" It spiked at step {curve.steps[i]}, from {number(usual)} to {number(curve.values[i])}."
            break
    return Diagnosis("nonfinite", message, curve.steps[index])


def _divergence(values: NDArray[np.float64], span: int) -> int | None:
    """Where a curve that ends far above its best stretch last left it.

    Far is twice that stretch's level and half way back to the start, both judged on quartiles, so that neither a
    late spike nor the noise of a loss near zero counts.
    """
    stretches = [values[i : i + span] for i in range(0, len(values) - span, span)]
    best = min(float(np.quantile(stretch, 0.75)) for stretch in stretches)
    best = min(best, float(values[:3].max()))  # a fine-tune can be ruined within its first stretch
    noise = float(np.median(np.abs(np.diff(values[: 2 * span]))))
    limit = best + max(abs(best), (float(np.median(values[:span])) - best) / 2, 3 * noise)
    if values[0] > _WIDEST_GUESS:  # it began at guessing or worse, and to end half as high again is as far
        limit = min(limit, 1.5 * float(values[0]))
    if np.quantile(values[-span:], 0.25) <= limit:
        return None
    return int(np.flatnonzero(values[:-span] <= limit)[-1]) + 1


def _explosion(values: NDArray[np.float64]) -> int | None:
    """In a few points only a gross rise tells: the last two are five times the first, and no trifle."""
    high = values > max(5 * abs(values[0]), 1.0)
    return int(np.flatnonzero(~high)[-1]) + 1 if len(values) > 2 and high[-2:].all() else None


def _is_frozen(values: NDArray[np.float64], chance: float | None) -> bool:
    """Whether a loss that never fell stands still to four digits, as when the output is constant."""
    level = float(values[-1])
    still = len(values) >= 5 and np.ptp(values[1:]) < 1e-4 * level and abs(values[0] - level) < 0.01 * level
    return bool(still and level >= (0.98 * chance if chance else 0.1))


def _is_guessing(values: NDArray[np.float64], span: int, chance: float | None, steps: list[int]) -> bool:
    """Whether the curve is flat at the level of guessing or above. Flat and low is a late fine-tune."""
    level = float(np.median(values[-span:]))
    # With the level of guessing known, a fall from a bad start down to it is no learning either.
    watched = values[len(values) // 2 :] if chance else values
    third = max(len(watched) // 3, 2)
    early, late = watched[:third], watched[-third:]
    error = float(np.std(np.diff(watched))) / math.sqrt(third)
    if early.mean() - late.mean() > max(3 * error, 0.01 * abs(level)):
        return False
    if chance:
        return level >= 0.98 * chance
    # Guessing gives every batch about the same loss. And a resumed run's loss may be high only by its scale.
    steady, resumed = np.std(values[-third:]) < 0.05 * level, steps[0] > steps[-1] - steps[0]
    at_a_guess = steady and any(-0.02 < level / math.log(classes) - 1 < 0.05 for classes in _COMMON_CLASS_COUNTS)
    return bool(at_a_guess or (level > _WIDEST_GUESS and not resumed))
