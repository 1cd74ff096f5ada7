"""The default rules of other tools, applied to a float32 loss curve. Each says whether it would raise an alarm."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Losses = NDArray[np.float64]


def _megatron(found: Losses, golden: Losses, finals: Losses) -> bool:
    return bool((~np.isclose(found, golden, rtol=0.05, atol=0)).sum() > min(max(len(golden) // 100, 1), 50))


def _final(losses: Losses) -> float:
    return float(losses[len(losses) * 5 // 6 :].mean())


def _deviations(limit: float) -> Callable[[Losses, Losses, Losses], bool]:
    return lambda found, golden, finals: not abs(_final(found) - finals.mean()) <= limit * finals.std(ddof=1)


# Each takes the run's losses, those of an unchanged run, and the final losses of the baseline's ten seeds.
RULES: dict[str, Callable[[Losses, Losses, Losses], bool]] = {
    "Megatron-LM and nbval, exact": lambda found, golden, _: not np.array_equal(found, golden),
    "pytest-regressions, 1e-5": lambda found, golden, _: not np.allclose(found, golden, rtol=1e-5),
    "Megatron-LM, 5%": _megatron,
    "Paddle CE, mean 1% worse": lambda found, golden, _: not found[2:].mean() <= 1.01 * golden[2:].mean(),
    "TorchBench, final 7%": lambda found, golden, _: not abs(_final(found) / _final(golden) - 1) <= 0.07,
    "NBTest, 4.47 sd": _deviations(4.47),
    "Conbench, 5 sd": _deviations(5),
}


def alarms(found: list[float], golden: list[float], finals: list[float]) -> dict[str, bool]:
    arrays = np.array(found), np.array(golden), np.array(finals)
    return {name: len(found) != len(golden) or rule(*arrays) for name, rule in RULES.items()}
