"""The names in a log that count its lines, such as `step` and `epoch`. Those of curves are in `store/roles.py`."""

import re
from functools import lru_cache
from typing import Literal

Role = Literal["step", "total_step", "epoch", "rank", "value"]

_COUNTERS: dict[Role, re.Pattern[str]] = {
    "total_step": re.compile(r"(^|_)(global_?(step|iter)|num_updates|total_?(steps?|iters?|timesteps)|timesteps?)$"),
    "step": re.compile(
        r"(^|_)(step|iter|itr|iteration|(mini)?batch|update)(_?(id|idx|no|num|number))?$|^(it|steps|iters)$"
    ),
    "epoch": re.compile(r"(^|_)(epoch|ep|pass|episode|round)(_?(id|idx|no|num|number))?$|^train$"),
    "rank": re.compile(r"(^|_)(rank|worker|replica)$"),
}
MENTION = "ep|it|batch|pass|round|update"  # text with none of these names no step and no epoch
_NO_COUNTER = re.compile(
    r"(^|_)(per|max|last|best|save|warmup|every|start|end|lora|decay|sec|s)(_|$)"
    r"|loss_(step|epoch|iter|batch)$|(acc|time)\w*_\w+$"
)


@lru_cache(maxsize=4096)
def role(name: str) -> Role:
    if _NO_COUNTER.search(name):
        return "value"
    return next((found for found, pattern in _COUNTERS.items() if pattern.search(name)), "value")
