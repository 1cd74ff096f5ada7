"""Quality's false alarms and power on real runs of modded-nanogpt, beside simpler rules.

Each trial draws 10 runs as the baseline, one as the night and up to six for its confirmation. Every rule looks
at the worse side only. A simple rule is confirmed by the median of three repeats.
"""

import argparse
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd

from nightbook.checks.gates import curve_windows
from nightbook.checks.gates.limits import MAX_REPEATS, REPEATS
from nightbook.checks.verdict import judge, wants_repeats
from nightbook.store.baseline import Baseline, RunsBaseline, StoredRun
from nightbook.store.record import Curve, Metric, RunRecord

NOW = datetime.now(UTC)
COMPARISONS = {
    "false alarms": ("unet_tweaks", "unet_tweaks"),
    "+0.24%": ("mudd_baseline-s1480", "mudd_baseline-s1430"),
    "+0.14%": ("xsa_this_pr_v1", "xsa_baseline"),
}


def records(table: pd.DataFrame, group: str) -> list[RunRecord]:
    found = []
    rows = table[table.group.str.startswith(group) & (table.metric == "val_loss")]
    for seed, (_, run) in enumerate(rows.groupby(["group", "run"])):
        record = RunRecord(id=str(seed), recipe="nanogpt", profile="quick", seed=seed, started=NOW, status="finished")
        record.kinds = ["quality"]
        record.curves["loss"] = Curve(steps=run.step.tolist(), values=run.value.tolist())
        record.metrics["final_loss"] = Metric(value=run.value.iloc[-1], better="lower", gate=True)
        found.append(record)
    return found


def fails(stored: list[RunRecord], night: RunRecord, repeats: list[RunRecord], with_curve: bool) -> bool:
    edges = curve_windows.window_edges([run.curves["loss"] for run in stored])
    runs = [
        StoredRun(
            id=run.id,
            metrics={"final_loss": run.metrics["final_loss"].value},
            curves={"loss": curve_windows.window_means(run.curves["loss"], edges)},
        )
        for run in stored
    ]
    windows = {"loss": edges} if with_curve else {}
    baseline = Baseline(quality=RunsBaseline(recorded=NOW, reason="", parameters={}, windows=windows, runs=runs))
    verdict = judge(night, baseline)
    for count in (REPEATS, MAX_REPEATS):
        if wants_repeats(verdict):
            verdict = judge(night, baseline, repeats[:count])
    return verdict.verdict == "failed"


def rates(table: pd.DataFrame, before: str, after: str, trials: int) -> dict[str, float]:
    old, new, generator = records(table, before), records(table, after), np.random.default_rng(0)
    counts: Counter[str] = Counter()
    for _ in range(trials):
        order = generator.permutation(len(old))
        stored = [old[index] for index in order[:10]]
        night, *repeats = (new[i] for i in (order[10:] if before == after else generator.permutation(len(new)))[:7])
        finals = np.array([run.metrics["final_loss"].value for run in stored])
        gap = night.metrics["final_loss"].value - finals.mean()
        counts.update({"fixed 1%": int(gap > 0.01 * finals.mean())})
        confirmed = np.median([run.metrics["final_loss"].value for run in repeats[:REPEATS]]) - finals.mean()
        for limit in (3, 4.47, 5):
            counts[f"{limit} sd, one run"] += int(gap > limit * finals.std(ddof=1))
            counts[f"{limit} sd, confirmed"] += int(min(gap, confirmed) > limit * finals.std(ddof=1))
        counts["Nightbook, one run"] += fails(stored, night, [], with_curve=True)
        counts["Nightbook, final loss"] += fails(stored, night, repeats, with_curve=False)
        counts["Nightbook, final loss and curve"] += fails(stored, night, repeats, with_curve=True)
    return {rule: count / trials for rule, count in counts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path, help="with the columns group, run, step, metric and value")
    parser.add_argument("--trials", type=int, default=10_000)
    options = parser.parse_args()
    table = pd.read_csv(options.csv)
    found = {
        name: rates(table, before, after, options.trials if before == after else options.trials // 10)
        for name, (before, after) in COMPARISONS.items()
    }
    print(pd.DataFrame(found).to_string(float_format="{:.2%}".format))


if __name__ == "__main__":
    main()
