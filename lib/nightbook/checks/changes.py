"""What differs between a run and its baseline, other than the results."""

from collections.abc import Mapping, Sequence
from typing import Any

from nightbook.store.baseline import Provenance
from nightbook.store.parameters import SPECIAL
from nightbook.store.record import RunRecord


def overrides(run: RunRecord | Provenance, stored: Provenance) -> list[str]:
    """The parameters and data in which `run` departs from a baseline file. Data that has only moved does not."""
    found = _parameters(run, stored)
    if run.data and run.data == stored.data:
        found.pop("data", None)
    elif run.data and stored.data:
        found["data fingerprint"] = f"data fingerprint {stored.data} -> {run.data}"
    return list(found.values())


def departures(record: RunRecord, files: Sequence[Provenance]) -> list[str]:
    """All that a verdict names: what differs from the baseline, and each `-p` that the baseline does not share."""
    found = [line for file in files for line in overrides(record, file)]
    for file in files:
        if (moved := _parameters(record, file).get("data")) and moved not in found:
            found.append(f"{moved}, with the same fingerprint")
    stored = SPECIAL.keys() | {name for file in files for name in file.parameters}
    found += [f"{name} set to {_shown(value)}" for name, value in record.overrides.items() if name not in stored]
    return list(dict.fromkeys(found))


def _parameters(run: RunRecord | Provenance, stored: Provenance) -> dict[str, str]:
    return {
        name: f"{name} {_shown(was)} -> {_shown(run.parameters[name])}"
        for name, was in stored.parameters.items()
        if name in run.parameters and name not in SPECIAL and run.parameters[name] != was
    }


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
