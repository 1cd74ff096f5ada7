"""Comparing two replay traces, entry by entry."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from nightbook.store.trace import Entry, Phase, Section, Trace

# Module outputs come and go in a harmless rewrite; what they feed shows whether it was one.
_OPTIONAL: tuple[Phase, ...] = ("forward", "evaluation", "logged")


@dataclass(frozen=True)
class Pair:
    """A stored entry and the run's. One of them is None where only the other side has it."""

    step: int
    phase: Phase
    name: str
    stored: Entry | None
    found: Entry | None
    renamed_to: str | None = None
    optional: bool = False

    @property
    def ratio(self) -> float:
        """The difference as a multiple of the tolerance."""
        if self.stored is None or self.found is None:
            return 0.0 if self.optional else math.inf
        return _ratio(self.stored, self.found)

    @property
    def differs(self) -> bool:
        return self.ratio > 1


def distance(one: Entry, other: Entry) -> float:
    gaps = abs(one[0] - other[0]), abs(one[1] - other[1])
    return max(gaps) if math.isfinite(sum(gaps)) else math.inf


def pairs(stored: Trace, found: Trace) -> list[Pair]:
    """All entries of both traces, in the order in which the baseline computed them."""
    theirs = {(section.step, section.phase): section for section in found.sections}
    result: list[Pair] = []
    for section in stored.sections:
        result += _paired(section, theirs.pop((section.step, section.phase), None))
    for section in theirs.values():
        result += _paired(None, section)
    return sorted(result, key=lambda pair: (pair.step, pair.phase == "logged"))  # what is logged follows from the rest


def first_difference(stored: Trace, found: Trace) -> Pair | None:
    return next((pair for pair in pairs(stored, found) if pair.differs), None)


def matched(stored: Sequence[Trace], found: Sequence[Trace]) -> list[tuple[Trace | None, Trace | None]]:
    """Each stored trace with the run's own, then the run's new ones. Values decide first, then names, then order."""
    rules: list[Callable[[Trace, Trace], bool]] = [
        lambda one, other: one.name == other.name and not first_difference(one, other),
        lambda one, other: one.name != other.name and not first_difference(one, other),
        lambda one, other: one.name == other.name,
        lambda one, other: True,
    ]
    partners: dict[int, Trace] = {}
    free = list(found)
    for rule in rules[-1:] if len(stored) == len(found) == 1 else rules:
        for index, trace in enumerate(stored):
            places = (place for place, other in enumerate(free) if index not in partners and rule(trace, other))
            if (place := next(places, None)) is not None:
                partners[index] = free.pop(place)
    return [*((trace, partners.get(index)) for index, trace in enumerate(stored)), *((None, new) for new in free)]


def changed(stored: Sequence[Trace], found: Sequence[Trace]) -> tuple[Trace, Trace] | None:
    """The first trace that both sides have, and that differs."""
    both = ((one, other) for one, other in matched(stored, found) if one and other)
    return next(((one, other) for one, other in both if first_difference(one, other)), None)


def first_change(stored: Sequence[Trace], found: Sequence[Trace]) -> Pair | None:
    """The first difference in any trace that both sides have."""
    return first_difference(*both) if (both := changed(stored, found)) else None


def _ratio(stored: Entry, found: Entry) -> float:
    gap, tolerance = distance(stored, found), stored[2]
    if tolerance is None:
        return math.inf if gap == math.inf else 0.0
    return gap / tolerance if tolerance else math.inf if gap else 0.0


def _paired(stored: Section | None, found: Section | None) -> Iterator[Pair]:
    either = stored or found
    assert either is not None
    step, phase = either.step, either.phase
    ours, theirs = stored.entries if stored else {}, dict(found.entries) if found else {}
    optional = phase == "logged" or (phase in _OPTIONAL and bool(ours and theirs))
    partners = _partners(ours, theirs)
    for name, entry in ours.items():
        partner = partners.get(name)
        other = theirs.pop(partner) if partner else None
        yield Pair(step, phase, name, entry, other, partner if partner != name else None, optional)
    for name, entry in theirs.items():
        yield Pair(step, phase, name, None, entry, optional=optional)


def _partners(ours: dict[str, Entry], theirs: dict[str, Entry]) -> dict[str, str]:
    """For each stored name, the run's name for the same tensor. Where the names changed, the values decide."""
    if ours.keys() == theirs.keys():
        return {name: name for name in ours}
    partners = {name: name for name in ours if name in theirs and _ratio(ours[name], theirs[name]) <= 1}
    free = {name: entry for name, entry in theirs.items() if name not in partners}
    for name, entry in ours.items():
        if name not in partners and (same := next((n for n in free if _ratio(entry, free[n]) <= 1), None)):
            partners[name] = same
            del free[same]
    left = [name for name in ours if name not in partners]
    partners |= {name: name for name in left if free.pop(name, None)}
    left = [name for name in left if name not in partners]
    if len(left) == len(free):  # renamed and changed at once
        partners |= dict(zip(left, free, strict=True))
    return partners
