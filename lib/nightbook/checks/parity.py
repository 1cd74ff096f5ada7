"""Parity: does a fast path agree with its float64 reference?"""

import math
import statistics

from nightbook.checks.wording import command, percent
from nightbook.store.record import RunRecord, TensorError
from nightbook.store.summary import Check

BLIND = 0.5  # a tensor with a wider relative tolerance is mostly round-off
_BROKEN = "is not finite, or has another shape than the float64 reference"


def check(record: RunRecord) -> list[Check]:
    if not record.parity:
        message = f"The notebook compares no fast path. Add a call of run.parity, then: {command('run', record)}"
        return [Check(kind="parity", name="parity", outcome="skipped", message=message)]
    checks = [_check(name, tensors, record) for name, tensors in record.parity.items()]
    for found in checks:
        found.message = f"{found.message} {record.parity_notes.get(found.name, '')}".strip()
    return checks


def differs(tensor: TensorError) -> bool:
    """An error that is NaN differs. A tolerance that is not finite says nothing either way."""
    return math.isfinite(tensor.tolerance) and not tensor.error <= tensor.tolerance


def _check(name: str, tensors: list[TensorError], record: RunRecord) -> Check:
    if wrong := [tensor for tensor in tensors if differs(tensor)]:
        first = wrong[0]
        off = f"is {percent(first.error)} off the float64 reference" if math.isfinite(first.error) else _BROKEN
        message = (
            f"{name}: {first.name} {off}, where round-off may explain {percent(first.tolerance)}. "
            f"It is the first of {len(wrong)} that differ, among {len(tensors)} tensors."
        )
        return Check(kind="parity", name=name, outcome="fail", message=message, value=first.error, high=first.tolerance)
    if not tensors:
        return Check(kind="parity", name=name, outcome="skipped", message=f"{name}: no tensor could be compared.")
    seen = [tensor for tensor in tensors if tensor.tolerance < BLIND]
    if 2 * len(seen) <= len(tensors):
        message = (
            f"{name}: round-off swamps {len(tensors) - len(seen)} of {len(tensors)} tensors. "
            f"Give run.parity a larger batch or trained weights, then: {command('run', record)}"
        )
        return Check(kind="parity", name=name, outcome="skipped", message=message)
    closest = max(seen, key=lambda tensor: tensor.error / tensor.tolerance if tensor.tolerance else 0)
    message = f"{name}: {len(seen)} tensors agree with the float64 reference; {closest.name} is closest to its limit."
    sights = sorted(tensor.tolerance for tensor in seen)
    message += (
        f" It would have seen a fault of {percent(statistics.median(sights))} in half of them, "
        f"and one of {percent(sights[math.ceil(0.9 * len(sights)) - 1])} in nine of ten."
    )
    if len(seen) < len(tensors):
        message += f" Another {len(tensors) - len(seen)} are mostly round-off."
    return Check(
        kind="parity",
        name=name,
        outcome="pass",
        message=message,
        value=closest.error,
        high=closest.tolerance,
        detectable=statistics.median(tensor.tolerance for tensor in seen),
    )
