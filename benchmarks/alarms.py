"""False alarms of one gate on simulated noise of many shapes, and how often it catches a shift.

Each night draws a baseline, a run and its confirmation runs. Each of a recipe's gates has its share of the budget.
"""

import argparse
from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator

from nightbook.checks.gates.limits import BUDGET, MAX_REPEATS, REPEATS, Gate
from nightbook.checks.gates.stats import Noise
from nightbook.store.record import Better

Draw = Callable[[Generator, tuple[int, int]], np.ndarray]


def _collapsing(share: float) -> Draw:
    return lambda g, size: g.normal(0.95, 0.003, size) - 0.85 * (g.random(size) < share)


NOISES: dict[str, tuple[Draw, Better]] = {
    "normal": (lambda g, size: g.normal(0.9, 0.01, size), "higher"),
    "negative loss": (lambda g, size: g.normal(-3, 0.1, size), "lower"),
    "lognormal loss": (lambda g, size: g.lognormal(0, 0.3, size), "lower"),
    "skewed: exponential": (lambda g, size: 10 + g.exponential(0.1, size), "lower"),
    "skewed: reward under a ceiling": (lambda g, size: 500 - g.lognormal(2, 1.5, size), "higher"),
    "discrete: accuracy on 20 cases": (lambda g, size: g.binomial(20, 0.97, size) / 20, "higher"),
    "discrete: a count of errors": (lambda g, size: g.poisson(1, size) * 1.0, "lower"),
    "discrete: a rare error": (lambda g, size: g.poisson(0.3, size) * 1.0, "lower"),
    "heavy tails: t(3)": (lambda g, size: 10 + 0.1 * g.standard_t(3, size), "lower"),
    "heavy tails: Cauchy": (lambda g, size: -200 + g.standard_cauchy(size), "higher"),
    "heavy tail: Pareto": (lambda g, size: 1 + g.pareto(1.5, size), "lower"),
    "one seed in ten collapses": (_collapsing(0.1), "higher"),
    "one seed in four collapses": (_collapsing(0.25), "higher"),
}


def fails(stored: Sequence[float], runs: Sequence[float], better: Better, gates: int = 1) -> bool:
    """As a night decides. `runs` are its own, and then as many repeats as it may ask for."""
    gate = Gate(Noise.of(stored, better), BUDGET / gates, 0.05)
    for repeats in range(0, MAX_REPEATS + 1, REPEATS):
        decision = gate.decide(runs[0], runs[1 : 1 + repeats])
        if not decision.repeat:
            break
    return decision.outcome == "fail"


def rate(noise: str, nights: int, stored: int = 10, gates: int = 1, shift: float = 0.0) -> float:
    """The share of nights on which one of `gates` independent gates fails."""
    draw, better = NOISES[noise]
    values = draw(np.random.default_rng(0), (nights * gates, stored + 1 + MAX_REPEATS))
    values[:, stored:] += shift
    return sum(fails(row[:stored], row[stored:], better, gates) for row in values.tolist()) / nights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=100_000)
    nights = parser.parse_args().nights
    print("| noise | one gate | three gates | one gate, five stored runs |\n|---|---|---|---|")
    for noise in NOISES:
        rates = rate(noise, nights), rate(noise, nights, gates=3), rate(noise, nights, stored=5)
        print(f"| {noise} | {' | '.join(f'{found:.2%}' for found in rates)} |", flush=True)
    for size in (3, 4, 5):
        print(f"A shift of {size} sd in normal noise is caught: {rate('normal', nights // 10, shift=-size / 100):.0%}")


if __name__ == "__main__":
    main()
