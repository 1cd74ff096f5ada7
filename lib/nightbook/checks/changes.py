"""What differs between a run and its baseline, other than the results."""

from collections.abc import Mapping
from typing import Any

from nightbook.store.baseline import Provenance
from nightbook.store.parameters import SPECIAL
from nightbook.store.record import RunRecord


def overrides(run: RunRecord | Provenance, stored: Provenance) -> list[str]:
    """The parameters and data in which `run` departs from a baseline file."""
    same_data = bool(run.data) and run.data == stored.data  # it may have moved
    ignored = SPECIAL.keys() | ({"data"} if same_data else set())
    found = [
        f"{name} {_shown(was)} -> {_shown(run.parameters[name])}"
        for name, was in stored.parameters.items()
        if name in run.parameters and name not in ignored and run.parameters[name] != was
    ]
    if run.data and stored.data and not same_data:
        found.append(f"data fingerprint {stored.data} -> {run.data}")
    return found


def environment_changes(record: RunRecord, stored: Provenance) -> list[str]:
    """The packages, commits and machine in which `record` departs from a baseline file."""
    return between(stored.environment.facts(), record.environment.facts())


def between(was: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The facts that both sides have, and that differ."""
    return [
        f"{name} {_shown(fact)} -> {_shown(now[name])}" for name, fact in was.items() if now.get(name, fact) != fact
    ]


def _shown(value: Any) -> str:
    return '""' if value == "" else str(value)
