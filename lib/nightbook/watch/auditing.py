"""Auditing a training."""

from collections.abc import Mapping

from nightbook.checks.audit import findings as judging
from nightbook.errors import Unreplayable, UsageError
from nightbook.store.probe_reports import AuditReport
from nightbook.store.record import Finding
from nightbook.watch.training import Training, turns

STEPS = 10


def audit(training: Training, steps: int, allow: Mapping[str, str] | None) -> list[Finding]:
    """One `skipped` finding says why, if it could not be audited."""
    if not isinstance(steps, int) or steps < 1:
        raise UsageError(f"An audit watches at least one step, and not {steps!r}. Ten are usually enough.")
    if not isinstance(allow or {}, Mapping) or not all(str(reason or "").strip() for reason in (allow or {}).values()):
        raise UsageError(
            'Each finding that is allowed needs a reason, as in: allow={"weights: backbone": "it is fixed"}'
        )
    try:
        trained = turns(heard := training.watch("audit", steps))
    except Unreplayable as problem:
        return [_skipped(f"The {training.noun} cannot be audited. {problem}")]
    # Backward passes with no step at all are a finding too.
    flagged = [[news] for news in heard if news.get("report") and news["report"]["flags"]]
    if not (trainings := trained or flagged):
        return [_skipped(f"{training.nothing_in(heard)}, so there is nothing to audit.")]
    reports = [[AuditReport.model_validate(news["report"]) for news in turn] for turn in trainings]
    found = judging.findings(reports, allow or {})
    made = sum(turn[0].steps for turn in reports)
    ranks = f" on {len(reports[0])} ranks" if len(reports[0]) > 1 else ""
    watched = f"{made} optimizer step{'s were' if made != 1 else ' was'} watched{ranks}."
    return [*found, Finding(kind="audit", name="steps", outcome="pass", message=watched)]


def _skipped(message: str) -> Finding:
    return Finding(kind="audit", name="audit", outcome="skipped", message=message)
