"""The health of trainings whose losses need not fall: GANs, and reinforcement learning."""

import math
from collections.abc import Iterator

import numpy as np

from nightbook.checks.health import loss
from nightbook.checks.health.divergence import MIN_POINTS, Values, bounded
from nightbook.checks.health.loss import Diagnosis
from nightbook.checks.wording import number, step
from nightbook.store.record import Curve, RunRecord
from nightbook.store.roles import names_a_gan, names_an_agent, player_of

_ENOUGH_EPISODES = 20
_EXPLODED = 1000  # times its early size


def diagnose(record: RunRecord, main: str) -> Diagnosis | None:
    """None for an ordinary training. The names of its curves tell, or else that of its recipe or log."""
    curves = {name: curve for name, curve in record.curves.items() if curve.steps}
    players = {
        curves[name].player_as(name): name
        for name in sorted(curves, key=lambda n: ("loss" in n.lower(), len(curves[n].steps), -len(n)))
    }
    named = record.recipe.rpartition("/")[2]
    gan = {"generator", "discriminator"} <= players.keys() or player_of(main) == "discriminator" or names_a_gan(named)
    if not (gan or "reward" in players or player_of(main) == "agent" or names_an_agent(named)):
        return None
    if found := loss.nonfinite(main, curves[main]):
        return found
    if not gan and "reward" in players and (found := _by_reward(players["reward"], curves[players["reward"]])):
        return found
    sides = [players[side] for side in ("discriminator", "generator") if gan and side in players]
    for name in dict.fromkeys([*sides, main]):
        winning = len(sides) == 2 and name == sides[0] and _has_soared(curves[sides[1]])
        collapsed = gan and name in (sides or [main]) and _collapse(name, curves[name], 1e-2 if winning else 1e-3)
        if found := collapsed or _breakdown(name, curves[name]):
            return found
    what = "a GAN" if gan else "reinforcement learning"
    judged = (
        "It has not collapsed, frozen or exploded."
        if gan
        else "It has not frozen or exploded. Log a reward, which says more."
    )
    return Diagnosis("healthy", f"{loss.course(main, curves[main])}. The loss of {what} need not fall. {judged}")


def by_reward_alone(record: RunRecord) -> Iterator[tuple[str, Diagnosis]]:
    """For a run that logs no loss."""
    rewards = [name for name, curve in record.curves.items() if curve.player_as(name) == "reward"]
    for name in sorted(rewards, key=lambda name: -len(record.curves[name].steps))[:1]:
        if not loss.nonfinite(name, record.curves[name]) and (found := _by_reward(name, record.curves[name])):
            yield name, found


def _finite(curve: Curve) -> Values:
    values = np.array(curve.values)
    return bounded(values[np.isfinite(values)])


def _has_soared(curve: Curve) -> bool:
    """Whether its last tenth is several times what was usual. A Wasserstein loss has no such scale."""
    values = _finite(curve)
    return bool(len(values) and values.min() > 0 and np.median(values[-len(values) // 10 :]) > 3 * np.median(values))


def _collapse(name: str, curve: Curve, nothing: float) -> Diagnosis | None:
    """One side has won outright: its loss has long been under `nothing`, so the other gets no gradient."""
    values = np.abs(_finite(curve))
    level = float(np.quantile(values[: max(len(values) // 4, 3)], 0.75)) if len(values) else 0.0
    since = int(np.flatnonzero(values > nothing * min(level, 1)).max(initial=-1)) + 1
    if level < 0.01 or len(values) - since < max(5, len(values) // 10):
        return None
    message = (
        f"{name} has been as good as 0 since step {step(curve.steps[since])}: one side of the GAN has won "
        "outright, and the other cannot learn. Slow the winner down."
    )
    return Diagnosis("diverged", message, curve.steps[since])


def _breakdown(name: str, curve: Curve) -> Diagnosis | None:
    values = _finite(curve)
    if len(values) < MIN_POINTS:
        return None
    span, sizes = max(len(values) // 10, 3), np.abs(values)
    limit = _EXPLODED * max(float(np.median(sizes[:span])), 1.0)
    if np.median(sizes[-span:]) > limit:
        at = curve.steps[int(np.flatnonzero(sizes <= limit).max(initial=-1).clip(None, len(values) - 2)) + 1]
        return Diagnosis(
            "diverged", f"{loss.course(name, curve)}: it exploded at step {step(at)}. Look at the learning rate.", at
        )
    late = values[len(values) // 2 :]
    # A frozen loss may still twitch. But where most values are equal, they may only have been rounded.
    spread = np.ptp(np.quantile(late, [0.25, 0.75])) or np.ptp(late)
    if spread <= 1e-4 * abs(late[-1]) and (late[-1] or not values.any()):
        return Diagnosis("not_learning", f"{loss.course(name, curve)}: it no longer moves. Look at the gradients.")
    return None


def _wander(values: Values) -> float:
    """The spread that the differences between neighbours do not show. A logged mean of many episodes has it."""
    slow = np.var(values) - np.var(np.diff(values)) if len(values) >= MIN_POINTS else 0.0
    return math.sqrt(max(slow, 0.0))


def _by_reward(name: str, curve: Curve) -> Diagnosis | None:
    """None where the reward is too short to tell."""
    values, said = _finite(curve), loss.course(name, curve)
    if len(values) < 3:
        return None
    span = max(len(values) // 10, min(len(values) // 3, 3))
    means = np.convolve(values, np.ones(span) / span, "valid")
    error = float(np.std(np.diff(values))) / math.sqrt(span)  # of the difference of two means
    gain, end = float(means.max() - means[0]), float(means[-1] - means[0])
    wander = min(0.1 * abs(means[0]), 3 * max(_wander(values[:span]), _wander(values[len(values) // 2 :])))
    if len(values) >= MIN_POINTS and gain > max(6 * error, wander) and end < gain / 4:
        at = curve.steps[
            int(np.flatnonzero(means > means[0] + gain / 2).max().clip(None, len(values) - span - 1)) + span
        ]
        best, last = number(float(means.max())), number(float(means[-1]))
        message = f"{name} rose to {best}, and collapsed by step {step(at)}: it ends at {last}."
        return Diagnosis("diverged", f"{message} Look at the learning rate.", at)
    third = len(values) // 3
    rise, noise = values[-third:].mean() - values[:third].mean(), error * math.sqrt(span / third)
    if rise > max(2 * noise, wander) or end > max(2 * error, wander):
        return Diagnosis("healthy", f"{said}. That counts in reinforcement learning, whose loss need not fall.")
    if len(values) >= _ENOUGH_EPISODES and not loss.is_resumed(curve.steps):
        return Diagnosis("not_learning", f"{said}: it does not rise. Look at the learning rate and the exploration.")
    return None
