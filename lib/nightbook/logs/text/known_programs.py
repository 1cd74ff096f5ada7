"""The rules that serve only one program's log, such as Paddle's, spaCy's or YOLOv5's."""

import re
from typing import NamedTuple

from nightbook.logs.text.free_text import NUMBER, Field, Fields
from nightbook.store import roles


class Line(NamedTuple):
    """A line whose pattern has the groups `name` and `value`, and may have `step`."""

    pattern: str
    kpi: bool = False  # the value is a final figure, which gates
    also: str = ""  # a second name for the value


_KPI = rf"\s++\[*+(?P<value>{NUMBER})"
_LINES = [
    # Paddle's language model
    Line(rf"\bptblm\s++(?P<name>(?=\S{{0,200}}duration)\S{{1,200}}){_KPI}", kpi=True, also="epoch_seconds"),
    Line(rf"\bptblm\s++(?P<name>\S{{1,200}}){_KPI}", kpi=True),
    Line(rf"\b(?P<name>(?:[a-z]++[ _])?(?:ppl|loss|cost))\s++(?P<step>\d++)\s++(?=\d++\.\d)(?P<value>{NUMBER})"),
    # Paddle's continuous evaluation
    Line(rf"\bkpis\s++(?P<name>\S{{1,200}}){_KPI}", kpi=True),
]
MENTION = "ptblm|kpis"  # these mark such a line, where the general reader would see nothing in it


def fields_in(text: str) -> Fields | None:
    """The values of a line of a known format."""
    for line in _LINES:
        if found := re.search(line.pattern, text, re.ASCII | re.IGNORECASE):
            known_as = filter(None, [roles.normalised(found["name"]), line.also])
            counters = {"step": Field("step", *found.span("step"))} if "step" in found.groupdict() else {}
            return Fields([Field(name, *found.span("value")) for name in known_as], counters, kpi=line.kpi)
    return None


def columns(header: tuple[str, ...]) -> tuple[str, ...]:
    """A table's columns, under the names that say what they mean."""
    meanings = {}
    if "score" in header and not any("epoch" in name for name in header):  # spaCy
        meanings["e"] = "epoch"
    if "epoch" in header and not any("loss" in name for name in header):  # YOLOv5: the parts of the loss, and their sum
        meanings["total"] = "total_loss"
    return tuple(meanings.get(name, name) for name in header)


def sums_its_rows(header: tuple[str, ...]) -> bool:
    """spaCy's table sums the loss since its last row, so the row of step 0 has only one batch."""
    return {"epoch", "step", "score"} <= set(header) and any(name.startswith("loss_") for name in header)
