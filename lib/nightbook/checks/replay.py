"""Replay: is it still the same computation? If not, where does it first differ?"""

import math
import statistics

from nightbook.checks.traces import Pair, distance, matched, pairs
from nightbook.checks.wording import command, percent
from nightbook.store.baseline import ReplayBaseline
from nightbook.store.record import RunRecord
from nightbook.store.summary import Check, Outcome
from nightbook.store.trace import Phase, Trace

# For each phase: how to name a tensor of it, and what to make of it being the first to differ.
_WORDS: dict[Phase, tuple[str, str]] = {
    "initialisation": ("initialisation of {}", "Look at how the model is built or loaded."),
    "input": ("input {}", "The weights match up to there, so look at the data and its preparation."),
    "forward": ("forward output of {}", "Weights, inputs and earlier layers match, so look at that layer."),
    "loss": ("{}", "Inputs and outputs match up to there, so look at the loss function and the labels."),
    "gradient": (
        "gradient of {}",
        "The loss and later layers' gradients match, so look at the backward pass of that layer or the next.",
    ),
    "clipping": ("clipping: the {}", "The raw gradients match, so look at what clips or scales them."),
    "buffer": ("buffer of {}", "Outputs and gradients match, so look at how that layer keeps its statistics."),
    "update": (
        "update of {}",
        "Inputs, outputs and gradients match up to there, so look at the optimizer and its schedule.",
    ),
    "evaluation": ("evaluation output of {}", "Training matches up to there, so look at eval() and that layer."),
    "logged": ("logged {}", "The model's outputs match, so look at how that value is computed."),
}


def check(record: RunRecord, baseline: ReplayBaseline | None) -> list[Check]:
    """A check for each trace. The first is called `trace`, and the others after their functions."""
    both = matched(baseline.traces if baseline else [], record.traces) or [(None, None)]
    checks = [_check(record, stored, found) for stored, found in both]
    for number, (traces, found) in enumerate(zip(both, checks, strict=True) if len(both) > 1 else ()):
        name = next((trace.name for trace in traces if trace and trace.name), f"replay {number + 1}")
        found.name, found.message = f"trace of {name}" if number else "trace", f"{name}: {found.message}"
    failed = any(found.outcome == "fail" for found in checks)
    # The problem of a function that has no trace on either side.
    if record.replay_problem and all(stored and found for stored, found in both) and not failed:
        checks.append(Check(kind="replay", name="another trace", outcome="skipped", message=record.replay_problem))
    return checks


def _check(record: RunRecord, stored: Trace | None, found: Trace | None) -> Check:
    enable = command("record", record, "--checks", "replay")

    def result(outcome: Outcome, message: str, **figures: float | None) -> Check:
        plain = Check(kind="replay", name="trace", outcome=outcome, message=message)
        return plain.model_copy(update=figures | {"recordable": not record.replay_problem})

    if found is None:
        problem = record.replay_problem or f"The notebook does not call run.replay{' for it' * bool(record.replay)}."
        if stored:
            return result("fail", f"There is a stored trace, but none to compare with it. {problem}")
        return result("skipped", f"{problem} To enable replay, change that, then: {enable}")
    if stored is None:
        return result("skipped", f"No stored trace. To record one: {enable}")
    compared = pairs(stored, found)
    if first := next((pair for pair in compared if pair.differs), None):
        message = describe(first)
        if found.draws != stored.draws:
            message += (
                f" It also draws random numbers {found.draws} times, and the baseline {stored.draws}: "
                "a harmless edit that shifts the random stream may be all that this is."
            )
        norm, _, tolerance = first.stored or (0.0, 0.0, None)
        if not (first.found and tolerance):
            return result("fail", message)
        sight = tolerance / norm if norm else None
        return result(
            "fail", message, value=first.found[0], low=norm - tolerance, high=norm + tolerance, detectable=sight
        )
    steps = len({pair.step for pair in compared if pair.phase == "update"})
    checked = [pair.stored for pair in compared if pair.stored and pair.found and pair.stored[2] is not None]
    message = f"{len(checked):,} tensors of {steps} float64 steps match the stored trace."
    if stored.unchecked:
        message += f" Another {stored.unchecked} are too noisy to check."
    if renamed := next((pair for pair in compared if pair.renamed_to), None):
        message += (
            f" Layers were only renamed ({renamed.name} is now {renamed.renamed_to}). To store the names: {enable}"
        )
    elif loose := next((pair for pair in compared if not (pair.stored and pair.found)), None):
        message += f" Only one trace has {loose.name}, which changes no result. To store the new one: {enable}"
    sights = [tolerance / norm for norm, _, tolerance in checked if norm and tolerance]
    return result("pass", message, detectable=statistics.median(sights) if sights else None)


def describe(pair: Pair, stored: str = "the baseline", found: str = "this run") -> str:
    """A first difference in words. `stored` and `found` name the two sides."""
    return f"step {pair.step}, {_difference(pair, stored, found)}. {_WORDS[pair.phase][1]}"


def _difference(pair: Pair, stored: str, found: str) -> str:
    subject = _WORDS[pair.phase][0].format(pair.renamed_to or pair.name)
    if pair.found is None:
        return f"{subject} is in {stored}, but not in {found}"
    if pair.stored is None:
        return f"{subject} is in {found}, but not in {stored}"
    was, now, gap = pair.stored[0], pair.found[0], distance(pair.stored, pair.found)
    if not math.isfinite(gap):
        return f"{subject} is not finite"
    if not was or not now:
        return f"{subject} has norm {now:.4g}, against {was:.4g} in {stored}"
    if abs(now - was) < gap / 20:
        return f"{subject} has the same size as in {stored}, but its values differ by about {percent(gap / was)}"
    return f"{subject} is {percent(now / was - 1)} {'larger' if now > was else 'smaller'} than in {stored}"
