"""What the users of one program's log need, and the general reader should not know."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from nightbook.logs.text.free_text import NUMBER, Field, Fields
from nightbook.store import roles


@dataclass(frozen=True)
class Line:
    """A line whose pattern has the groups `name` and `value`, and may have `step`."""

    pattern: str
    kpi: bool = False  # the value is a final figure, which gates
    also: str = ""  # a second name for the value


@dataclass(frozen=True)
class Column:
    """A column that means `meaning` in a table that has the column `beside`, and none with the word `unless`."""

    name: str
    meaning: str
    beside: str
    unless: str


@dataclass(frozen=True)
class Sums:
    """A table with these columns sums the loss since its last row. The row of step 0 has only one batch."""

    columns: frozenset[str]


_KPI = rf"\s++\[*+(?P<value>{NUMBER})"
FORMATS: dict[str, list[Line | Column | Sums]] = {
    "Paddle's language model": [
        Line(rf"\bptblm\s++(?P<name>(?=\S{{0,200}}duration)\S{{1,200}}){_KPI}", kpi=True, also="epoch_seconds"),
        Line(rf"\bptblm\s++(?P<name>\S{{1,200}}){_KPI}", kpi=True),
        Line(rf"\b(?P<name>(?:[a-z]++[ _])?(?:ppl|loss|cost))\s++(?P<step>\d++)\s++(?=\d++\.\d)(?P<value>{NUMBER})"),
    ],
    "Paddle's continuous evaluation": [Line(rf"\bkpis\s++(?P<name>\S{{1,200}}){_KPI}", kpi=True)],
    "spaCy": [Column("e", "epoch", beside="score", unless="epoch"), Sums(frozenset({"epoch", "step", "score"}))],
    "YOLOv5, whose table has the parts of the loss and their sum": [
        Column("total", "total_loss", beside="epoch", unless="loss")
    ],
}
_RULES = [rule for rules in FORMATS.values() for rule in rules]
_LINES = [(re.compile(rule.pattern, re.ASCII | re.IGNORECASE), rule) for rule in _RULES if isinstance(rule, Line)]
WORDS = ("ptblm", "kpis")  # that mark such a line, where the general reader would see nothing in it


def fields_in(text: str) -> Fields | None:
    """The values of a line of a known format."""
    for pattern, line in _LINES:
        if found := pattern.search(text):
            known_as = filter(None, [roles.normalised(found["name"]), line.also])
            counters = {"step": Field("step", *found.span("step"))} if "step" in pattern.groupindex else {}
            return Fields([Field(name, *found.span("value")) for name in known_as], counters, kpi=line.kpi)
    return None


def columns(header: tuple[str, ...]) -> Iterator[str]:
    """A table's columns, under the names that say what they mean."""
    meanings = {
        rule.name: rule.meaning
        for rule in _RULES
        if isinstance(rule, Column) and rule.beside in header and not any(rule.unless in name for name in header)
    }
    return (meanings.get(name, name) for name in header)


def sums_its_rows(header: tuple[str, ...]) -> bool:
    summed = any(name.startswith("loss_") for name in header)
    return summed and any(isinstance(rule, Sums) and rule.columns <= set(header) for rule in _RULES)
