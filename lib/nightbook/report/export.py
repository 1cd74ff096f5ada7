"""The history as CSV."""

import csv
import json
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, TextIO

from nightbook.store.history import CHECKS, COLUMNS, PART
from nightbook.store.record import CODE_OF


def write_csv(rows: Iterable[tuple[Any, ...]], file: TextIO) -> None:
    writer = csv.writer(file)
    writer.writerow([*COLUMNS[:-1], "host", "machine", "versions", "part"])
    writer.writerows([*map(_cell, row[:-1]), *_facts(row[-1])] for row in rows)


@lru_cache(maxsize=10_000)
def _facts(stored: str) -> list[str]:
    facts = json.loads(stored)
    host, machine, part, _ = (facts.pop(name, "") for name in ("host", "machine", PART, CHECKS))
    versions = "; ".join(
        f"{name} {fact}" for name, fact in facts.items() if not name.startswith(("parameter ", CODE_OF))
    )
    return [*map(_cell, (host, machine, versions, part))]


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
