"""Throwaway suites, and the time and memory of commands."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import nbformat
import psutil

ROOT = Path(__file__).resolve().parents[1]
BIN = Path(sys.executable).parent
NIGHTBOOK = str(BIN / "nightbook")
ENVIRONMENT = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # the most that the command and all its processes held at once


def idle_suite(root: Path, recipes: int) -> Path:
    """Recipes of 16 cells that compute nothing."""
    (root / "notebooks").mkdir(parents=True)
    for name in (f"idle{number}" for number in range(recipes)):
        sources = [f"import nightbook\nrun = nightbook.start({name!r})", *["pass"] * 12]
        sources += ['run.result(error=1 + seed / 1000, better="lower")', "run.finish()"]
        cells = [nbformat.v4.new_code_cell("seed = 0", metadata={"tags": ["parameters"]})]
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        notebook = nbformat.v4.new_notebook(
            cells=[*cells, *map(nbformat.v4.new_code_cell, sources)], metadata={"kernelspec": kernel}
        )
        nbformat.write(notebook, root / "notebooks" / f"{name}.ipynb")
    return root


def seconds(command: Sequence[object], cwd: Path = ROOT, codes: Sequence[int] = (0,)) -> float:
    start = time.perf_counter()
    done = subprocess.run([*map(str, command)], cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode not in codes:
        raise SystemExit(f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - start


def medians(commands: Sequence[Sequence[object]], repeats: int, cwd: Path = ROOT) -> list[float]:
    """The commands take turns."""
    rounds = [[seconds(command, cwd) for command in commands] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def cost(command: Sequence[object], cwd: Path = ROOT, codes: Sequence[int] = (0,)) -> Cost:
    start, peak = time.perf_counter(), 0
    with psutil.Popen([*map(str, command)], cwd=cwd, env=ENVIRONMENT, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            time.sleep(0.05)
    if process.returncode not in codes:
        raise SystemExit(f"{command} ended with {process.returncode}.")
    return Cost(time.perf_counter() - start, peak / 1e6)
