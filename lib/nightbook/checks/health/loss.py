"""What a loss curve says about a training run, with no baseline."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nightbook.checks.health import divergence, spikes
from nightbook.checks.health.divergence import MIN_POINTS, WIDEST_GUESS, Values, bounded
from nightbook.checks.wording import number, step
from nightbook.store.record import Curve, Step

_COMMON_CLASS_COUNTS = (2, 10, 100, 1000)


@dataclass(frozen=True)
class Diagnosis:
    verdict: Literal["healthy", "nonfinite", "diverged", "not_learning"]
    message: str
    first_bad_step: Step | None = None
    spike: Step | None = None  # of one that recovered


def diagnose(name: str, curve: Curve, chance: float | None = None) -> Diagnosis:
    """Judge a loss curve. `chance` is the loss of guessing, where it is known."""
    if found := nonfinite(name, curve, is_loss=True):
        return found
    values, role = bounded(curve.values), curve.role_as(name)
    span = _span(len(values))
    said = course(name, curve)
    if role == "perplexity" and values.min() > 0:
        values = np.log(values)
    if (index := divergence.onset(values, span)) is not None:
        best, last = number(min(curve.values[: max(index, 1)])), number(curve.values[-1])
        message = (
            f"{name} rose at step {step(curve.steps[index])} and did not come back: it was as low as {best}, and ends "
            f"at {last}. Look at the learning rate and the data."
        )
        return Diagnosis("diverged", message, curve.steps[index])
    can_guess = len(values) >= MIN_POINTS and (chance or role != "regression")
    if can_guess and _is_guessing(values, span, chance, curve.steps):
        guess = f" ({number(chance)})" if chance else ""
        message = f"{said}, no better than guessing{guess}. Look at the learning rate, gradients and labels."
        return Diagnosis("not_learning", message)
    if _is_frozen(values, chance, curve.steps):
        return Diagnosis("not_learning", f"{said}: it does not move. Look at the learning rate, gradients and labels.")
    if spike := spikes.highest(bounded(curve.values)):
        at, peak = curve.steps[spike.place], number(curve.values[spike.place])
        message = f"{said}. It spiked at step {step(at)}, from {number(spike.usual)} to {peak}, and recovered."
        return Diagnosis("healthy", message, spike=at)
    return Diagnosis("healthy", f"{said}.")


def course(name: str, curve: Curve) -> str:
    span = _span(len(curve.values))
    start, end = (number(float(np.median(bounded(part)))) for part in (curve.values[:span], curve.values[-span:]))
    return f"{name} went from {start} to {end}"


def _span(points: int) -> int:
    """The length of a stretch: a tenth of the curve."""
    return max(points // 10, min(4, points // 2), 1)


def stuck_gradient(name: str, curve: Curve) -> Diagnosis | None:
    """A gradient norm that stays NaN. An odd one, or an infinite one, is routine under loss scaling."""
    start = max((index + 1 for index, value in enumerate(curve.values) if not math.isnan(value)), default=0)
    if len(curve.values) - start < MIN_POINTS:
        return None
    return Diagnosis("nonfinite", f"{name} is nan from step {curve.steps[start]} to the end.", curve.steps[start])


def nonfinite(name: str, curve: Curve, *, is_loss: bool = False) -> Diagnosis | None:
    """The first value that is not finite, and the spike before it, or the long rise of a loss."""
    index = next((i for i, value in enumerate(curve.values) if not math.isfinite(value)), None)
    if index is None:
        return None
    message = f"{name} is {curve.values[index]} at step {step(curve.steps[index])}."
    rise = divergence.onset(bounded(curve.values[:index]), _span(index)) if is_loss and index else None
    if rise is not None and rise < index - 5:
        return Diagnosis(
            "nonfinite", f"{message} It began to rise at step {step(curve.steps[rise])}.", curve.steps[index]
        )
    for i in range(max(index - 5, 1), index):
        usual = float(np.median(curve.values[max(i - 10, 0) : i]))
        if curve.values[i] > 1.4 * usual > 0:
            message += f" It spiked at step {step(curve.steps[i])}, from {number(usual)} to {number(curve.values[i])}."
            break
    return Diagnosis("nonfinite", message, curve.steps[index])


def _is_frozen(values: Values, chance: float | None, steps: list[Step]) -> bool:
    """Whether a loss that never fell stands still to four digits, as when the output is constant or no label counts."""
    if not values.any():
        return len(values) >= MIN_POINTS and not is_resumed(steps)
    level = float(values[-1])
    still = len(values) >= 5 and np.ptp(values[1:]) < 1e-4 * abs(level) and abs(values[0] / level - 1) < 0.01
    return bool(still and (abs(level) >= 0.1 or (chance and level >= 0.98 * chance)))


def is_resumed(steps: list[Step]) -> bool:
    return steps[0] > steps[-1] - steps[0]


def _is_guessing(values: Values, span: int, chance: float | None, steps: list[Step]) -> bool:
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
    steady = np.std(values[-third:]) < 0.05 * level
    at_a_guess = any(-0.02 < level / math.log(classes) - 1 < 0.05 for classes in _COMMON_CLASS_COUNTS)
    return bool(steady and (at_a_guess or (level > WIDEST_GUESS and not is_resumed(steps))))
