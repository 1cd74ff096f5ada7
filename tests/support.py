"""Small suites and records for the tests."""

import json
import os
import subprocess
import sys
import textwrap
import time
from datetime import UTC, datetime
from pathlib import Path

import nbformat
import psutil
import warm

from nightbook.checks.gates import required
from nightbook.machine.facts import Environment
from nightbook.store import files
from nightbook.store.baseline import Baseline, RunsBaseline
from nightbook.store.record import Curve, Metric, RunRecord
from nightbook.store.summary import Summary
from nightbook.workflows.baselines import storing

ROOT = Path(__file__).resolve().parents[1]
BIN = Path(sys.executable).parent
NIGHTBOOK = [sys.executable, "-m", "nightbook"]
PARAMETERS = 'profile = "quick"\nseed = 0\ndevice = "auto"\nlevel = 1.0\n'
# No curve, so that no figure is drawn: a night of it takes two seconds.
SCORE = 'run.result(error=level + seed % 5 / 1000, better="lower")'
CURVE = "for step in range(30):\n    run.log(step, loss=level / (1 + step) + seed % 5 / 1000)"


class Project:
    """A suite in a folder of the test's own, driven through the command line."""

    def __init__(self, root):
        self.root, self.latest = root, root / "runs" / "latest"
        (root / "notebooks").mkdir(parents=True, exist_ok=True)

    def recipe(self, name, *cells, parameters="", finish=True):
        sources = [f"import os, signal, subprocess, sys, time\nimport nightbook\nrun = nightbook.start({name!r})"]
        sources += [*(cells or [SCORE]), *(["run.finish()"] if finish else [])]
        return self.notebook(name, *sources, parameters=PARAMETERS + parameters)

    def notebook(self, name, *sources, parameters=None):
        cells = [nbformat.v4.new_code_cell(textwrap.dedent(source).strip()) for source in sources]
        if parameters is not None:
            cells.insert(0, nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]}))
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        path = self.root / "notebooks" / f"{name}.ipynb"
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
        return path

    def write(self, name, text):
        files.write_text(self.root / name, textwrap.dedent(text))
        return self.root / name

    def baseline(self, name, runs=10):
        """What recording `SCORE` would store."""
        stored = baseline_of([record(seed, error=1 + seed % 5 / 1000) for seed in range(runs)]).quality
        stored.parameters = {"level": 1.0}
        path = self.root / "baselines" / name / "quick" / "quality-float32.json"
        files.write(path, stored)
        return path

    def start(self, *arguments, env=None):
        """A command whose processes are all new ones, to be signalled and counted."""
        return self._start(arguments, warm.cold(environment_with(env or {})))

    def _start(self, arguments, env):
        command = [*NIGHTBOOK, *map(str, arguments)]
        return subprocess.Popen(
            command, cwd=self.root, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def __call__(self, *arguments, code=0, env=None):
        """The output of a command that must exit with `code`."""
        process = self._start(arguments, environment_with(env or {}))
        output = process.communicate(timeout=600)[0]
        assert process.returncode == code, output
        assert "Traceback (most recent" not in output, output
        return output

    def summary(self):
        return files.read(self.latest / "summary.json", Summary)

    def verdicts(self):
        return {recipe.name: recipe for recipe in self.summary().recipes}

    def record(self, name):
        return files.read(self.latest / name / "run.json", RunRecord)

    def stored(self, name, file="quality-float32"):
        return files.read(self.root / "baselines" / name / "quick" / f"{file}.json", RunsBaseline)

    def cells(self, name):
        return json.loads((self.latest / name / "notebook.ipynb").read_text())["cells"]


def environment_with(variables):
    """A PYTHONPATH among `variables` goes in front of the tests' own."""
    paths = [found["PYTHONPATH"] for found in (variables, os.environ) if found.get("PYTHONPATH")]
    return os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}


def record(seed=0, loss=None, kind="quality", better="lower", **metrics):
    return RunRecord(
        id=f"run-{seed}",
        recipe="toy",
        profile="quick",
        seed=seed,
        started=datetime.now(UTC),
        status="finished",
        environment=Environment(machine="cpu-x2"),
        curves={"loss": Curve(steps=list(range(len(loss))), values=list(loss))} if loss is not None else {},
        metrics={name: Metric(value=value, kind=kind, better=better, gate=True) for name, value in metrics.items()},
    )


def baseline_of(records, kind="quality"):
    windows = storing.shared_windows(records) if kind == "quality" else {}
    runs = [storing.stored_run(found, kind, windows) for found in records]
    stored = RunsBaseline(recorded=datetime.now(UTC), reason="", parameters={}, windows=windows, runs=runs)
    stored.gates = required.of_run(records[0], kind)
    return Baseline(**{kind: stored})


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "It did not come about in time."
        time.sleep(0.05)
    return found


def pids_in(path):
    return [int(word) for word in path.read_text().split()] if path.exists() else []


def alive(pids):
    states = {process.pid: process.info["status"] for process in psutil.process_iter(["status"])}
    return [pid for pid in pids if states.get(pid, psutil.STATUS_ZOMBIE) != psutil.STATUS_ZOMBIE]


def running_in(folder):
    """The processes that work in `folder`, or in a sandbox's copy of it."""
    return [one.pid for one in psutil.process_iter(["cwd"]) if str(folder) in (one.info["cwd"] or "")]


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", "-C", str(folder), *identity, *arguments], text=True).strip()


def commit(folder, message):
    if not (folder / ".git").exists():
        git(folder, "init", "-q", "-b", "main")
        (folder / ".gitignore").write_text("runs/\n__pycache__/\n")
    git(folder, "add", "-A")
    git(folder, "commit", "-q", "--allow-empty", "-m", message)
    return git(folder, "rev-parse", "HEAD")
