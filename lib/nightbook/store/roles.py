"""What a curve or a figure of speed measures. A record has a field for it; the name only supplies the default."""

import re
from collections.abc import Iterable
from typing import Literal

# `gradient` may overflow, `perplexity` is judged by its logarithm, and `regression` has no level of guessing.
CurveRole = Literal["plain", "gradient", "perplexity", "regression"]
# Other work on the machine takes time from a run, but no memory.
Resource = Literal["time", "memory"]

_CURVES: dict[CurveRole, re.Pattern[str]] = {
    "gradient": re.compile(r"(?<!up)(?<!de)grad(?!e|ual)|gnorm"),
    "perplexity": re.compile(r"perplexity"),
    "regression": re.compile(r"(?<![a-z])(r?mse|mae|l1|l2|huber)(?![a-z\d])"),
}


def of_curve(name: str) -> CurveRole:
    return next((role for role, pattern in _CURVES.items() if pattern.search(name.lower())), "plain")


def of_speed(name: str) -> Resource:
    return "memory" if "memory" in name.lower() else "time"


def loss_among(curves: Iterable[str]) -> str | None:
    """The curve called `loss`, or the first with that word in it."""
    names = [name for name in curves if "loss" in name.lower() and "scale" not in name.lower()]
    return "loss" if "loss" in names else next(iter(names), None)
