"""Whether a failure is new, or the same as on an earlier night. One that has got far worse counts as new."""

import math
import re
from collections.abc import Mapping

from nightbook.store.summary import Check, RecipeVerdict

_NUMBER = re.compile(r"(?<![\w.])-?\d[\d,]*\.?\d*(?:e[-+]?\d+)?")
_WITH_DIGITS = re.compile(r"\S*\d\S*|\S*/tmp\S*")
_SIMILAR = 0.1  # of a value; and five times that of a number in a message, which may be an error of round-off


def failures_of(verdict: RecipeVerdict) -> dict[str, Check]:
    """By their labels. A verdict that no check gave stands as one."""
    failed = {check.label: check for check in verdict.failed_checks}
    unjudged = Check(kind="health", name=verdict.verdict, outcome="skipped", message=verdict.message)
    return {label: failed.get(label, unjudged) for label in verdict.failures}


def standing(verdict: RecipeVerdict, before: Mapping[str, Check | None]) -> dict[str, Check]:
    """Its failures. One that is as before stays as it was first seen, so that it cannot creep."""
    now = failures_of(verdict)
    return {label: old if (old := before.get(label)) and _alike(old, check) else check for label, check in now.items()}


def _alike(old: Check, new: Check) -> bool:
    if new.outcome != "fail":  # times, addresses and temporary paths differ from night to night
        return _WITH_DIGITS.sub("", old.message) == _WITH_DIGITS.sub("", new.message)
    if new.kind == "replay":  # which has no noise
        return old.message == new.message
    if old.value is not None and new.value is not None:
        width = new.high - new.low if new.high is not None and new.low is not None else 0.0
        noise = width if new.kind != "health" else 0.0
        return str(old.value) == str(new.value) or abs(new.value - old.value) <= max(noise, _SIMILAR * abs(old.value))
    if _NUMBER.sub("", old.message) != _NUMBER.sub("", new.message):
        return False
    numbers = ([float(text.replace(",", "")) for text in _NUMBER.findall(check.message)] for check in (old, new))
    return all(math.isclose(*pair, rel_tol=5 * _SIMILAR) for pair in zip(*numbers, strict=True))
