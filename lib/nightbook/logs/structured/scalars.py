"""From an experiment tracker's scalars to series."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nightbook.logs import counters
from nightbook.logs.series import EPOCH, ORDER, STEP, VALUE, AllSeries, Key, new_rows
from nightbook.store import roles


class Scalar(NamedTuple):
    time: float
    step: int
    name: str
    value: float


def add_to(found: AllSeries, scalars: Iterable[Scalar]) -> None:
    """`scalars` come in the order in which they were logged."""
    points, epoch = defaultdict(list), math.nan
    for order, scalar in enumerate(scalars):
        name = roles.normalised(scalar.name)
        if counters.role(name) == "value" or name in found.wanted or roles.is_measure(name):
            points[name].append((order, epoch, scalar.step, scalar.value))
        elif counters.role(name) == "epoch":
            epoch = scalar.value
            found.counts_episodes |= "episode" in name
    for name, logged in points.items():
        rows = new_rows(len(logged))
        rows[:, [ORDER, EPOCH, STEP, VALUE]] = logged
        if len(rows) > 1 and not np.any(rows[:, STEP]):  # a tracker that is given no step writes 0
            rows[:, STEP] = math.nan
            found.add(Key(name, "none"), rows)
        else:
            found.add(Key(name, "step"), rows)
