"""Judging final numbers against stored runs, for quality and for speed."""

from collections.abc import Sequence
from dataclasses import dataclass

from nightbook.checks.gate import Decision, Gate
from nightbook.checks.stats import MIN_RUNS, Noise
from nightbook.checks.wording import number, percent
from nightbook.store.baseline import RunsBaseline
from nightbook.store.record import Kind, RunRecord
from nightbook.store.summary import Check


@dataclass(frozen=True)
class Rule:
    """How one kind of check treats its baseline."""

    kind: Kind
    baseline: RunsBaseline
    alpha: float
    tolerance: float
    min_change: float = 0.0


def gated(record: RunRecord, kind: Kind) -> list[str]:
    return [name for name, metric in record.metrics.items() if metric.kind == kind and metric.gate]


def check_metric(name: str, record: RunRecord, repeats: Sequence[RunRecord], rule: Rule, enable: str) -> Check:
    """One gated metric. `enable` is the command that would give it a baseline."""
    metric, stored = record.metrics[name], rule.baseline.values(name)
    if not stored:
        message = f"{name} is {number(metric.value)}, and the baseline does not have it. To store it: {enable}"
        return Check(kind=rule.kind, name=name, outcome="skipped", message=message, value=metric.value)
    noise = Noise.of(stored, metric.better or "lower", log=rule.kind == "speed", calibrate=not rule.baseline.published)
    gate = Gate(noise, rule.alpha, rule.tolerance, max(rule.min_change, metric.min_change))
    again = [repeat.metrics[name].value for repeat in repeats if name in repeat.metrics]
    return as_check(rule, name, name, metric.value, gate, gate.decide(metric.value, again, confirmable=record.confirm))


def as_check(rule: Rule, name: str, subject: str, value: float, gate: Gate, decision: Decision) -> Check:
    noise = gate.noise
    message = f"{subject} is {_against(value, noise)}"
    if decision.repeated:
        confirmed = "confirm it" if decision.outcome == "fail" else "do not confirm it"
        message += f". Runs with fresh seeds {confirmed}: {number(decision.judged)}"
    message += f" (expected {number(decision.low)} to {number(decision.high)})."
    if decision.outcome == "suspect":
        message += " That is unusual, but not confirmed."
    if not noise.spread:
        if rule.baseline.published:
            why = "the baseline is published figures"
        else:
            why = (
                f"the baseline has under {MIN_RUNS} runs" if noise.runs < MIN_RUNS else "the stored runs do not differ"
            )
        message += f" Uncalibrated: {why}, so the tolerance is a stated {percent(gate.tolerance)}."
    return Check(
        kind=rule.kind,
        name=name,
        outcome=decision.outcome,
        message=message,
        value=decision.judged,
        low=decision.low,
        high=decision.high,
        detectable=decision.detectable,
        repeat=decision.repeat,
    )


def _against(value: float, noise: Noise) -> str:
    change = noise.change(value)
    if change is None or abs(change) < 1e-5:
        return f"{number(value)}, against the baseline's {number(noise.centre)}"
    side = "above" if change > 0 else "below"
    return f"{number(value)}, {percent(change)} {side} the baseline's {number(noise.centre)}"
