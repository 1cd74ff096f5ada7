"""Quality: are the loss curve and the final metrics within seed-to-seed noise?"""

from collections.abc import Sequence

from nightbook.checks.curves import window_means
from nightbook.checks.gate import BUDGET, SCREEN, Gate
from nightbook.checks.metrics import Rule, as_check, check_metric, gated
from nightbook.checks.stats import MIN_RUNS, Noise
from nightbook.checks.wording import command
from nightbook.store.baseline import Baseline, RunsBaseline
from nightbook.store.record import RunRecord
from nightbook.store.summary import Check

TOLERANCE = 0.05  # with too few runs, or runs that do not differ
PUBLISHED_TOLERANCE = 0.02


def alpha(record: RunRecord, baseline: Baseline) -> float:
    """Each gate's share of the recipe's false-alarm budget. Those of speed draw on it too."""
    gates = len(gated(record, "speed")) if baseline.speed else 0
    if baseline.quality:
        gates += len(gated(record, "quality")) + bool(_gated_curve(record, baseline.quality))
    return BUDGET / max(gates, 1)


def check(record: RunRecord, baseline: RunsBaseline | None, repeats: Sequence[RunRecord], alpha: float) -> list[Check]:
    enable = command("record", record)
    if baseline is None:
        message = f"No {record.precision} quality baseline. To record one: {enable}"
        return [Check(kind="quality", name="baseline", outcome="skipped", message=message)]
    rule = Rule("quality", baseline, alpha, PUBLISHED_TOLERANCE if baseline.published else TOLERANCE)
    checks = [check_metric(name, record, repeats, rule, enable) for name in gated(record, "quality")]
    if curve := _gated_curve(record, baseline):
        checks.append(_check_curve(curve, record, repeats, rule))
    nothing = f'Nothing gates. Add run.result(name=value, better="lower") to the notebook, then: {enable}'
    return checks or [Check(kind="quality", name="gates", outcome="skipped", message=nothing)]


def band(name: str, window: int, record: RunRecord, baseline: Baseline) -> tuple[float, float] | None:
    """Where the mean of one window of a curve is expected, if the baseline has it."""
    if not baseline.quality or not (stored := baseline.quality.window_values(name, window)):
        return None
    if name != record.loss_name:  # it does not gate, and may be of any distribution
        return min(stored), max(stored)
    gate = _window_gate(stored, len(baseline.quality.windows[name]) - 1, alpha(record, baseline))
    decision = gate.decide(gate.noise.centre)
    return decision.low, decision.high


def _window_gate(stored: list[float], windows: int, alpha: float) -> Gate:
    return Gate(Noise.of(stored, "lower"), alpha / windows, TOLERANCE, screen=SCREEN / windows)


def _gated_curve(record: RunRecord, baseline: RunsBaseline) -> str | None:
    """The loss curve. A stated tolerance suits it badly, so with few runs it gates only if nothing else does."""
    enough = sum(record.loss_name in run.curves for run in baseline.runs) >= MIN_RUNS or not gated(record, "quality")
    return record.loss_name if enough and record.loss_name in baseline.windows else None


def _check_curve(name: str, record: RunRecord, repeats: Sequence[RunRecord], rule: Rule) -> Check:
    """One gate a window, with the curve's budget split between them. The first of the worst speaks for all."""
    edges, label = rule.baseline.windows[name], f"{name} curve"
    means = window_means(record.curves[name], edges)
    again = [window_means(repeat.curves[name], edges) for repeat in repeats if name in repeat.curves]
    checks = []
    for window, mean in enumerate(means):
        stored = rule.baseline.window_values(name, window)
        if mean is None or not stored:
            continue
        gate = _window_gate(stored, len(means), rule.alpha)
        values = [value for repeat in again if (value := repeat[window]) is not None]
        subject = f"mean {name} over steps {edges[window]} to {edges[window + 1] - 1}"
        checks.append(as_check(rule, label, subject, mean, gate, gate.decide(mean, values, confirmable=record.confirm)))
    if 2 * len(checks) < len(means):
        message = (
            f"{name} ends at step {record.curves[name].steps[-1]}, and the baseline's goes on to step {edges[-1] - 1}: "
            f"the curves cannot be compared. If this is intended: {command('record', record)}"
        )
        return Check(kind="quality", name=label, outcome="fail", message=message)
    for outcome in ("fail", "suspect", "improved"):
        for found in checks:
            if found.outcome == outcome:
                return found
    return checks[-1]
