"""How many logs get the verdict and the loss series of their `labels.json`."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from nightbook import read_log
from nightbook.logs import Log


def _same(found: float | None, label: Any) -> bool:
    if found is None or label is None:
        return found is label
    return math.isclose(found, float(label), rel_tol=1e-6) or (math.isnan(found) and math.isnan(float(label)))


def agreement(log: Log, label: dict[str, Any]) -> tuple[bool, bool]:
    """Whether the verdict agrees, and the loss series."""
    ends = _same(log.loss.first, label["first_loss"]) and _same(log.loss.last_finite, label["last_finite_loss"])
    verdicts = [label["verdict"], *label["also_defensible"]]
    return log.verdict in verdicts, ends and log.loss.points == label["train_loss_points"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    labels = json.loads((folder / "labels.json").read_text())
    verdicts = exact = series = alarms = 0
    for label in labels:
        log = read_log(folder / label["file"])
        verdict_agrees, series_agrees = agreement(log, label)
        verdicts, series, exact = (
            verdicts + verdict_agrees,
            series + series_agrees,
            exact + (log.verdict == label["verdict"]),
        )
        alarms += label["verdict"] == "healthy" != log.verdict
        if not series_agrees or log.verdict != label["verdict"] or log.first_bad_step != label["first_bad_step"]:
            print(f"{log}\n  {log.loss}, first bad step {log.first_bad_step}\n  labelled: {label}")
    print(f"Of {len(labels)} logs: {verdicts} verdicts agree ({exact} with the first label), and {series} loss series.")
    print(f"Healthy logs that raised an alarm: {alarms}")


if __name__ == "__main__":
    main()
