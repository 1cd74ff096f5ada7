"""Accepting finished runs as the baseline."""

from collections.abc import Sequence
from pathlib import Path

from nightbook.errors import NightbookError, UsageError, unknown
from nightbook.store import files
from nightbook.store.record import KINDS, RECORD_FILE, RunRecord
from nightbook.store.suite import Suite
from nightbook.workflows import storing


def accept(suite: Suite, runs: Sequence[Path], reason: str, add: bool) -> list[str]:
    """Store the run records in and under `runs`, and say what was done. If one is unfit, nothing changes."""
    groups: dict[tuple[str, str], dict[str, RunRecord]] = {}
    for path in (path for run in runs for path in _record_files(run)):
        record = files.read(path, RunRecord)
        if record.recipe not in suite.recipes():
            raise unknown("recipe", record.recipe, suite.recipes())
        if record.profile not in suite.profiles(record.recipe):
            raise unknown(f"profile of {record.recipe}", record.profile, suite.profiles(record.recipe))
        groups.setdefault((record.recipe, record.profile), {})[record.id] = record
    with storing.lock(suite):
        changes = [
            storing.prepare(suite, sorted(records.values(), key=lambda record: record.started), KINDS, reason, add)
            for records in groups.values()
        ]
        refusals = [change.refusal for change in changes if change.refusal]
        if not any(change.documents for change in changes):
            raise NightbookError(" ".join(refusals) or "These runs have nothing new to store. Give a whole run.")
        return [line for change in changes for line in change.apply()] + refusals


def _record_files(run: Path) -> list[Path]:
    found = [run] if run.is_file() else sorted(run.glob(f"**/{RECORD_FILE}"))
    if not found:
        raise UsageError(f"{run} holds no {RECORD_FILE}. Give a night's folder, such as runs/latest, or a recipe's.")
    return found
