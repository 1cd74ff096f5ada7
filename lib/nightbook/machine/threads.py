"""The environment variables that decide how a job's threads share the cores."""

import os
from collections.abc import Mapping

# OpenMP's idle threads spin by default. Beside other work they then take the cores from the one that is waited for.
# A short spin, where GNU's library allows it, spares an idle machine most of the cost of waking them.
WAITING = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "1000"}
COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def waiting_politely(environment: Mapping[str, str]) -> dict[str, str]:
    """`environment` with the variables of `WAITING`, unless the user has set one of them."""
    return {**environment, **(WAITING if WAITING.keys().isdisjoint(environment) else {})}


def counts() -> dict[str, str | None]:
    """None for one that is not set."""
    return {name: os.environ.get(name) for name in COUNTS}
