"""Change points beside Apache Otava's, on labelled histories and on simulated steps.

Otava pins its own NumPy, and its analysis runs on ours: pip install --no-deps apache-otava
"""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from otava.analysis import compute_change_points

from nightbook.checks.history import changepoints

MARGIN = 5  # nights by which a found point may miss
Labelled = list[tuple[list[float], list[int]]]


def otava(values: Sequence[float]) -> list[int]:
    return [point.index for point in compute_change_points(list(values), window_len=50, max_pvalue=0.001)[0]]


def score(find: Callable[[Sequence[float]], list[int]], histories: Labelled) -> str:
    hits = found = wanted = 0
    for values, truth in histories:
        points = find(values)
        hits += sum(any(abs(point - true) <= MARGIN for point in points) for true in truth)
        found, wanted = found + len(points), wanted + len(truth)
    return f"{hits} of {wanted} found, {found - hits} others" + (
        f", F1 {2 * hits / max(found + wanted, 1):.2f}" * bool(wanted)
    )


def simulated(step: float, heavy: bool, count: int = 100) -> Labelled:
    """200 nights with one step of `step` standard deviations."""
    generator, histories = np.random.default_rng(1), []
    for at in generator.integers(20, 190, count).tolist():
        noise = generator.standard_t(3, 200) / 3**0.5 if heavy else generator.normal(size=200)
        histories.append(((100 + noise + step * (np.arange(200) >= at)).tolist(), [at] * bool(step)))
    return histories


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with change_points.json, and CSV files with a column `value`")
    folder = parser.parse_args().folder
    labels = json.loads((folder / "change_points.json").read_text())
    sets = {"real histories": [(pd.read_csv(folder / name).value.tolist(), truth) for name, truth in labels.items()]}
    for heavy in (False, True):
        sets |= {
            f"step of {step} sd, {'heavy tails' if heavy else 'normal'}": simulated(step, heavy)
            for step in (0, 1, 2, 4)
        }
    print("| data | Nightbook | Otava |\n|---|---|---|")
    for name, histories in sets.items():
        print(f"| {name} | {score(changepoints.find, histories)} | {score(otava, histories)} |", flush=True)


if __name__ == "__main__":
    main()
