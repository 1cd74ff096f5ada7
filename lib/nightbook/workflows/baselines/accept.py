"""Accepting finished runs, or recent nights, as the baseline."""

from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from pathlib import Path

from nightbook.checks.verdict import judge
from nightbook.errors import NightbookError, RunFailed
from nightbook.store import baseline, files, history, known, runs
from nightbook.store.kinds import Kind
from nightbook.store.record import RECORD_FILE, RunRecord
from nightbook.store.suite import Suite
from nightbook.workflows.baselines import storing


def accept(
    suite: Suite, paths: Sequence[Path], reason: str, add: bool, kinds: Collection[Kind], force: bool = False
) -> list[str]:
    """Store the run records in and under `paths`, and say what was done. If one is unfit, nothing changes.

    A run that fails against the baseline joins it only with `force`: it would widen the gate that caught it.
    """
    groups: dict[tuple[str, str], dict[str, RunRecord]] = {}
    for record in (record for path in paths for record in runs.load(path)):
        storing.require_known(suite, record.recipe, record.profile)
        groups.setdefault((record.recipe, record.profile), {})[record.id] = record
    with storing.lock(suite):
        above = [folder for path in paths for folder in path.resolve().parents]
        changes = [
            storing.prepare(suite, _in_order(one.values()), kinds, reason, add, above) for one in groups.values()
        ]
        records = [record for found in groups.values() for record in found.values()]
        failed = list(filter(None, (_failure(suite, record, kinds) for record in records))) if add else []
        if failed and not force:
            raise RunFailed(
                f"{failed[0]}\nTo add it would blind the gate that caught it, so nothing was stored. If the change is "
                "intended, replace the baseline with nightbook record. If the alarm was false, add --force."
            )
        return _applied(changes, [f"Warning: {line} It was added all the same." for line in failed])


def accept_nights(
    suite: Suite,
    out: Path,
    recipes: Sequence[str],
    profile: str,
    count: int,
    reason: str,
    add: bool,
    kinds: Collection[Kind],
) -> list[str]:
    """Store each recipe's last `count` passing nights.

    They become the speed baseline. Nights share a seed and so are one sample of quality: they join that baseline,
    and do not replace it.
    """
    changes, notes = [], []
    speed = [kind for kind in kinds if kind == "speed"]
    quality = [kind for kind in kinds if kind == "quality"]
    with history.opened(out) as past, storing.lock(suite):
        for recipe in recipes or suite.with_profile(profile):
            storing.require_known(suite, recipe, profile)
            paths = (out / night / recipe / RECORD_FILE for night in past.passing_nights(recipe, profile))
            found = (files.read(path, RunRecord) for path in paths if path.exists())
            timed = (record for record in found if "speed" in record.kinds and not record.shared_cpu)
            records = _in_order(islice(timed, count))
            if len(records) < count:
                notes.append(f"{recipe} has {len(records)} passing nights in {out}, and not {count}.")
            if records:
                changes.append(storing.prepare(suite, records, speed, reason, add, [out]))
                stored = baseline.load(suite.baselines(recipe, profile), records[-1]).quality
                failures = [_failure(suite, record, ["quality"]) for record in records]
                notes += [f"{line} It was left out of quality." for line in failures if line]
                sound = [record for record, failure in zip(records, failures, strict=True) if not failure]
                if sound and not (stored and stored.published):
                    changes.append(storing.prepare(suite, sound, quality, reason, True, [out]))
        return _applied(changes, notes)


def _failure(suite: Suite, record: RunRecord, kinds: Collection[Kind]) -> str:
    """How a run by itself fails against the stored baseline, if it does. Another trace is another computation."""
    stored = baseline.load(suite.baselines(record.recipe, record.profile), record)
    checks = judge(record, stored, listed=known.load(suite)).checks
    for check in checks:
        # A known failure is as far from the stored runs as any other.
        far = check.outcome == "fail" or (check.outcome == "known" and check.kind in ("quality", "speed"))
        if far and (check.kind in kinds or check.kind not in ("quality", "speed")):
            return f"{record.recipe}, seed {record.seed}, failed against the baseline. {check.kind}: {check.message}"
    return ""


def _in_order(records: Iterable[RunRecord]) -> list[RunRecord]:
    return sorted(records, key=lambda record: record.started)


def _applied(changes: Sequence[storing.Change], notes: Sequence[str] = ()) -> list[str]:
    remarks = [*notes, *(change.refusal for change in changes if change.refusal)]
    if not any(change.documents or change.obsolete for change in changes):
        remarks += [note for change in changes for note in change.notes]
        raise NightbookError(" ".join(remarks) or "These runs have nothing new to store. Give a whole run.")
    return [line for change in changes for line in change.apply()] + remarks
