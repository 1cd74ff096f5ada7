"""Excusing the failures that `known_failures.yaml` lists, until their entries expire."""

from collections.abc import Sequence

from nightbook.store.known import KNOWN_FILE, KnownFailure
from nightbook.store.record import RunRecord
from nightbook.store.summary import Check


def excuse(checks: Sequence[Check], record: RunRecord, listed: Sequence[KnownFailure]) -> None:
    """Turn each listed failure among `checks` into `known`."""
    today = record.started.astimezone().date()
    ours = [entry for entry in listed if entry.recipe == record.recipe and entry.profile in ("", record.profile)]
    for check in checks:
        entry = max((entry for entry in ours if _covers(entry, check)), key=lambda entry: entry.expires, default=None)
        if entry is None or check.outcome == "skipped":
            continue
        if check.outcome not in ("fail", "suspect"):
            check.message += f" It passes, so its entry in {KNOWN_FILE} can go."
        elif entry.expires < today:
            check.message += f" It was a known failure until {entry.expires} ({entry.reason}). Fix it, or list it anew."
        else:
            check.outcome, check.repeat = "known", False
            check.message = f"Known until {entry.expires} ({entry.reason}): {check.message}"


def _covers(entry: KnownFailure, check: Check) -> bool:
    named = _squeezed(entry.check) in map(_squeezed, (check.name, check.label, check.kind))
    return named and entry.matching.casefold() in check.message.casefold()


def _squeezed(name: str) -> str:
    return "".join(name.casefold().split())
