"""Warnings, given while a baseline is recorded, about gates that would miss even a large regression."""

from collections.abc import Iterator, Sequence

from nightbook.checks.gates import quality, required, speed
from nightbook.checks.gates.stats import collapsed
from nightbook.checks.wording import number, percent
from nightbook.store.baseline import Baseline, RunsBaseline, StoredRun
from nightbook.store.kinds import Kind
from nightbook.store.record import Better, RunRecord

_COARSE = {"higher": 0.5, "lower": 1.0}  # a score that must halve, or a loss that must double, before it is seen


def warnings(record: RunRecord, kind: Kind, stored: RunsBaseline) -> Iterator[str]:
    """The weak gates of a quality or speed baseline. `record` is one of its runs."""
    alpha = quality.alpha(record, Baseline(quality=stored) if kind == "quality" else Baseline(speed=stored))
    rule = (quality if kind == "quality" else speed).rule_for(record, stored, alpha)
    for name, how in required.gates(record, kind, stored).items():
        runs = [run for run in stored.runs if name in run.metrics]
        if not runs:
            continue
        gate, values = rule.gate(name, how), stored.values(name)
        by_seed = ", ".join(f"{_called(run)}: {number(run.metrics[name])}" for run in runs)
        sees = gate.decide(gate.noise.centre).detectable or 0.0
        yield from _collapses(name, runs, values, how.better)
        if gate.blind:
            yield f"The gate on {name} cannot fail, for even 0 would pass ({by_seed}). Fix the training, or drop it."
        elif not any(values):
            yield (
                f"{name} is 0 in every run ({by_seed}), so its noise is unknown. Any rise that fresh seeds confirm "
                "will fail. If a little is fine, give it at_most in place of better."
            )
        elif kind == "quality" and sees > _COARSE[how.better] and min(values) >= 0:
            yield f"The runs differ so much that {name} must move by {percent(sees)} to be seen ({by_seed})."
    if kind == "quality" and (curve := quality.gated_curve(record, stored)):
        runs = [run for run in stored.runs if (run.curves.get(curve) or [None])[-1] is not None]
        values = stored.window_values(curve, len(stored.windows[curve]) - 2)
        yield from _collapses(f"the end of the curve {curve}", runs, values, "lower")


def _collapses(name: str, runs: Sequence[StoredRun], values: Sequence[float], better: Better) -> Iterator[str]:
    if apart := collapsed(values, better):
        named = ", ".join(f"{_called(runs[index])} ({number(values[index])})" for index in apart)
        others = [value for index, value in enumerate(values) if index not in apart]
        yield (
            f"{name} collapsed with {named}; the others give {number(min(others))} to {number(max(others))}. "
            "Its gate cannot fail a night for collapsing, unless every repeat does too. Fix that, and record again."
        )


def _called(run: StoredRun) -> str:
    return run.id if run.seed is None else f"seed {run.seed}"
