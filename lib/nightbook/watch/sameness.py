"""Holding two ways of running one training against each other."""

import math
from pathlib import Path
from typing import Any

from nightbook.checks.traces import calibration, same
from nightbook.checks.traces.pairing import distance
from nightbook.checks.traces.same import Side
from nightbook.errors import Unreachable, Unreplayable, UsageError
from nightbook.store.probe_reports import SideReport
from nightbook.store.record import Finding, FindingOutcome
from nightbook.store.trace import MAX_STEPS, Trace
from nightbook.watch.command import Command
from nightbook.watch.training import Training, turns


def compare(name: str, first: Training, second: Training, steps: int) -> Finding:
    """It is `skipped` where the two cannot be compared."""
    if not isinstance(steps, int) or not 1 <= steps <= MAX_STEPS:
        raise UsageError(f"same compares 1 to {MAX_STEPS} steps, and not {steps!r}.")
    try:
        outcome, message = _compared(first, second, steps, dropout=True)
    except Unreplayable as problem:
        outcome, message = "skipped", f"the two cannot be compared. {problem}"
    return Finding(
        kind="same",
        name=name or "same",
        outcome=outcome,
        message=f"{name}: {message}" if name else message[0].upper() + message[1:],
    )


def _compared(first: Training, second: Training, steps: int, *, dropout: bool) -> tuple[FindingOutcome, str]:
    ours, theirs = _run(first, "first", steps, dropout=dropout), _run(second, "second", steps, dropout=dropout)
    made, their_steps = ours[0].trace.steps, theirs[0].trace.steps
    if bool(made) != bool(their_steps):
        raise Unreplayable(f"Only the {'first' if made else 'second'} makes an optimizer step.")
    traces, others = _with_tolerances(ours), _with_tolerances(theirs)
    if gap := same.first_gap(traces, others):
        if dropout and same.other_masks(ours, theirs, gap):
            outcome, message = _compared(first, second, steps, dropout=False)
            return outcome, f"{message} Dropout was off, since the two draw it in other pieces."
        if why := same.obstacle(ours, theirs, gap):
            raise Unreplayable(why)
        traces = _calibrated(first, ours, traces, steps, dropout)
        if gap := same.first_gap(traces, others):
            if why := same.obstacle(ours, theirs, gap):
                raise Unreplayable(why)
            return "fail", same.describe(ours, theirs, gap)
        if traces[0].unchecked > calibration.MAX_UNCHECKED * traces[0].size:
            raise Unreplayable(
                "Round-off grows so fast that it could hide a fault. Compare fewer steps, or lower the lr."
            )
    if made != their_steps:
        return "fail", f"the first makes {made} optimizer steps, and the second {their_steps}. Up to there they agree."
    if not made:
        return "pass", "both return the same, in float64."
    return "pass", f"the gradients and updates of {made} step{'s' if made > 1 else ''} are the same, in float64."


def _calibrated(first: Training, ours: Side, plain: list[Trace], steps: int, dropout: bool) -> list[Trace]:
    """With tolerances that allow for round-off as it grows in this training. That takes three more runs."""
    again = _run(first, "first", steps, dropout=dropout)
    if gap := same.first_gap(plain, _with_tolerances(again)):
        what = "differs from one run to the next. Seed each generator in it"
        if gap.stored and gap.found and not math.isfinite(distance(gap.stored, gap.found)):
            what = "is not finite"
        raise Unreplayable(f"The first by itself {what} (step {gap.step}, {gap.name}).")
    jittered = (_run(first, "first", steps, dropout=dropout, jitter_seed=seed) for seed in calibration.JITTER_SEEDS)
    return _with_tolerances(ours, *jittered)


def _with_tolerances(*runs: Side) -> list[Trace]:
    return calibration.with_tolerances(*([rank.trace for rank in run] for run in runs))


def _run(training: Training, which: str, steps: int, **settings: Any) -> Side:
    try:
        trained = turns(heard := training.watch("same", steps, **settings))
    except Unreachable as why:
        raise Unreplayable(f"The {which} cannot be watched. {why}") from None
    except Unreplayable as problem:
        raise Unreplayable(f"The {which} cannot run in float64. {problem}") from None
    if not trained:
        returned = [SideReport.model_validate(news["report"]) for news in heard if news.get("report")]
        if isinstance(training, Command) or not (returned and returned[0].trace.size):
            raise Unreplayable(f"The {which} makes no optimizer step with PyTorch, and returns no tensor or number.")
        return returned[:1]
    if isinstance(training, Command) and trained[-1][0].get("halted"):
        program = Path(trained[-1][0]["program"]).name
        if program.endswith(".py") and training.line.count(program) > sum(
            Path(news.get("program", "")).name == program for news in heard if not news["rank"]
        ):
            raise Unreplayable(
                f"The {which} was stopped after {steps} steps, before its next {program} began. Compare more steps."
            )
    ranks = range(len(trained[0]) if len({len(turn) for turn in trained}) == 1 else 1)
    return [same.joined([SideReport.model_validate(turn[rank]["report"]) for turn in trained]) for rank in ranks]
