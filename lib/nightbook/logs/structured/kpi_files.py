"""The baselines of Paddle's continuous evaluation: `latest_kpis/<name>_factor.txt`, one JSON record a line."""

import json
import math
from pathlib import Path

import numpy as np

from nightbook.errors import NightbookError
from nightbook.logs.final_metrics import kpi_value
from nightbook.store import roles, secrets

SUFFIX = "_factor.txt"
MAX_BYTES = 2**24


def is_factor_file(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIX)


def read_factor(path: Path) -> tuple[str, float | None]:
    """The KPI's name, and its value; None if the file has no record."""
    if path.stat().st_size > MAX_BYTES:
        raise NightbookError(f"{path} is over the limit of 16 MiB for a KPI file. Check that it is one.")
    records: list[float] = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig", errors="replace").splitlines(), 1):
        try:
            values = np.array(json.loads(line.strip() or "[]"), float).ravel().tolist()
            if not all(map(math.isfinite, values)):
                raise ValueError("not finite")
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            shown = secrets.known()(line)[:60]
            raise NightbookError(f"{path}, line {number}, is {shown!r}. Give finite numbers, as in [0.71].") from error
        records += [sum(values) / len(values)] if values else []
    return roles.normalised(path.name[: -len(SUFFIX)]), kpi_value(records) if records else None
