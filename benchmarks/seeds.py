"""False alarms of the committed baselines: whole nights, with confirmation runs, on seeds that they do not hold."""

import argparse
import subprocess
import sys
from collections import Counter
from pathlib import Path

from nightbook.store import files
from nightbook.store.summary import Summary

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*")
    parser.add_argument("--seeds", type=int, default=10)
    options, out = parser.parse_args(), ROOT / "runs" / "seeds"
    counts: Counter[tuple[str, str]] = Counter()
    for seed in range(1000, 1000 + options.seeds):
        command = [sys.executable, ROOT / "run_all.py", *options.recipes, "-p", "seed", str(seed), "--out", out]
        subprocess.run([*command, "--checks", "parity,quality"], check=False)
        counts.update((r.name, r.verdict) for r in files.read(out / "latest" / "summary.json", Summary).recipes)
    for (recipe, verdict), count in sorted(counts.items()):
        print(f"{recipe}: {verdict} on {count} of {options.seeds} seeds")


if __name__ == "__main__":
    main()
