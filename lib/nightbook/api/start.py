"""`nightbook.start`: from a notebook's globals to a `Run`."""

import importlib.util
import random
import re
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from nightbook.api.run import Run
from nightbook.errors import UsageError, unknown
from nightbook.machine import device as devices
from nightbook.store.job import Job, current_job
from nightbook.store.parameters import converted
from nightbook.store.record import RunRecord, new_id
from nightbook.store.suite import QUICK, Suite

PRECISIONS = ("float32", "tf32", "float16", "bfloat16")
_GPU_CODE = re.compile(r"\b(jax|paddle|tensorflow|keras|cupy)\b|run_script")


def start(name: str, *, precision: str | None = None, chance_loss: float | None = None, confirm: bool = True) -> Run:
    """Begin a run of the recipe `name`, which is the notebook's file name.

    It reads the parameters, seeds Python, NumPy and torch, and chooses the device.

    precision: what the recipe trains in on a GPU; it keys the quality baseline and switches TF32 on or off.
        On a CPU it is always float32. None leaves torch's settings alone.
    chance_loss: the loss of guessing, such as ln(classes). Health fails a run that stays there.
    confirm: whether the runner repeats a doubtful run with fresh seeds. Turn it off for a long recipe.
    """
    if precision not in (None, *PRECISIONS):
        raise unknown("precision", str(precision), PRECISIONS)
    namespace = sys._getframe(1).f_globals
    given = current_job()
    if given and given.recipe != name:
        raise UsageError(f"{given.recipe}.ipynb calls nightbook.start({name!r}). Change that to {given.recipe!r}.")
    suite = Suite(given.suite) if given else Suite.holding(name)
    sys.path += [str(folder) for folder in suite.code_folders() if str(folder) not in sys.path]
    parameters = _parameters(suite, name, namespace)
    started = datetime.now(UTC)
    run_id = new_id(started)
    job = given or Job(
        suite=suite.root,
        recipe=name,
        folder=suite.runs / "notebooks" / f"{name}-{run_id}",
        profile=parameters.get("profile", QUICK),
        seed=parameters.get("seed", 0),
        device=parameters.get("device", "auto"),
    )
    source = suite.source(name)
    imported = re.findall(r"^\s*(?:import|from)\s+(\w+)", source, re.MULTILINE)
    uses_torch = "torch" in sys.modules or bool("torch" in imported and importlib.util.find_spec("torch"))
    if uses_torch:
        from nightbook.probes.devices import problem_with

        device = devices.choose(job.device, problem_with)
    else:
        device = devices.choose(job.device) if job.device != "auto" or _GPU_CODE.search(source) else "cpu"
    record = RunRecord(
        id=run_id,
        recipe=name,
        profile=job.profile,
        seed=job.seed,
        started=started,
        parameters=parameters,
        device=device,
        precision=precision if precision and device != "cpu" else "float32",
        kinds=job.kinds,
        confirm=confirm,
        chance_loss=chance_loss,
    )
    random.seed(job.seed)
    np.random.seed(job.seed)
    if uses_torch:
        from nightbook.probes.devices import prepare

        prepare(device, job.seed, precision)
    return Run(record, job, namespace, imported, uses_torch=uses_torch, supervised=given is not None)


def _parameters(suite: Suite, name: str, namespace: dict[str, Any]) -> dict[str, Any]:
    """The current values of the parameters cell's names.

    Bare papermill injects `-p amp false` and YAML's `1e-4` as strings. Those are put right in the notebook too.
    """
    defaults = suite.defaults(name)
    values = {key: namespace[key] for key in defaults if key in namespace}
    mistyped = {
        key: value
        for key, value in values.items()
        if isinstance(value, str) and isinstance(defaults[key], int | float | list | tuple)
    }
    corrected = converted(mistyped, defaults, name)
    namespace.update(corrected)
    return {key: _plain(value) for key, value in (values | corrected).items()}


def _plain(value: Any) -> Any:
    """A value as it reads back from JSON."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    return str(value) if isinstance(value, Path) else re.sub(r" at 0x[0-9a-f]+", "", repr(value))
