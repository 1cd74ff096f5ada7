"""Comparing tonight's verdicts with the history: which failures are new, since when, and after which edits."""

from dataclasses import dataclass, field

from nightbook.checks import changes
from nightbook.checks.history import novelty
from nightbook.store import history
from nightbook.store.history import History
from nightbook.store.job import Job
from nightbook.store.record import RunRecord
from nightbook.store.summary import Check, RecipeVerdict


@dataclass
class Recalled:
    standing: dict[str, Check] = field(default_factory=dict)  # each failure, as it was first seen
    green_code: dict[str, str] = field(default_factory=dict)  # of the last green night


def recall(
    past: History, night: str, whole: bool, job: Job, verdict: RecipeVerdict, record: RunRecord | None
) -> Recalled:
    """It fills in the verdict's fields that depend on earlier nights."""
    before = past.standing_failures(job.recipe, job.profile, whole=whole)
    found = Recalled(novelty.standing(verdict, before))
    verdict.new_failures = [label for label, check in found.standing.items() if check is not before.get(label)]
    # What this run did not look at has not recovered.
    seen = all(history.kind_of(failure) in ("health", *job.kinds) for failure in before)
    verdict.recovered = bool(before) and seen and not verdict.failures and not job.overridden
    if verdict.verdict in ("failed", "error"):
        verdict.failing_since = past.failing_since(job.recipe, job.profile)
    if record and (green := past.last_green_entry(job.recipe, job.profile, night)):
        verdict.last_green, found.green_code = green.night, changes.code_in(green.facts)
        verdict.since_green = changes.between(green.facts, record.facts())
    return found
