"""Timing functions against each other."""

import time
from collections.abc import Callable, Mapping

Stopwatch = Callable[[Callable[[], object]], float]

MIN_SAMPLES = 3


def wall_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def interleaved(
    functions: Mapping[str, Callable[[], object]], stopwatch: Stopwatch, repeats: int, warmup: int, budget: float | None
) -> dict[str, list[float]]:
    """Milliseconds of each call. The functions take turns, in alternating order, so that drift hits them alike."""
    for function in functions.values():
        for _ in range(warmup):
            stopwatch(function)
    samples: dict[str, list[float]] = {name: [] for name in functions}
    order, start = list(functions), time.monotonic()
    for done in range(repeats):
        if budget is not None and done >= MIN_SAMPLES and time.monotonic() - start > budget:
            break
        for name in order:
            samples[name].append(stopwatch(functions[name]) * 1e3)
        order.reverse()
    return samples
