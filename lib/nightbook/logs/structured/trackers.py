"""The runs that experiment trackers keep on disk. MLflow's and W&B's are read with their own libraries."""

import json
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from nightbook.errors import NightbookError, UsageError
from nightbook.logs.structured import tensorboard
from nightbook.logs.structured.scalars import Scalar

_MLFLOW_SETTINGS = {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}
_BLOCK, _HEAD = 32768, 7  # of a .wandb file, which is a LevelDB log behind a header of its own


class Tracked(NamedTuple):
    name: str
    scalars: Callable[[], list[Scalar]]


def runs_in(path: Path) -> list[Tracked]:
    """Empty for an ordinary log."""
    if not path.is_dir():
        if path.name == "mlflow.db" and path.exists():
            return _in_database(path)
        return [Tracked(str(path), partial(_of_wandb, path))] if path.suffix == ".wandb" else []
    found = [Tracked(str(file.parent), partial(_of_wandb, file)) for file in sorted(path.rglob("run-*.wandb"))]
    mlflow = (file.parent for file in sorted(path.rglob("meta.yaml")) if (file.parent / "metrics").is_dir())
    for run in mlflow:
        if not {".trash", "models"} & {*run.relative_to(path).parts}:
            store = run.resolve().parents[1].as_uri()
            found.append(Tracked(str(run), partial(_of_mlflow, store, run.resolve().name, run)))
    # The other trackers may keep a copy of TensorBoard's files.
    boards = () if found else tensorboard.runs_in(path).items()
    return found + [Tracked(str(run), partial(tensorboard.scalars_of, parts)) for run, parts in boards]


@contextmanager
def _mlflow(address: str, place: Path) -> Iterator[Any]:
    from unittest.mock import patch

    try:
        with patch.dict(os.environ, _MLFLOW_SETTINGS):
            from mlflow import MlflowClient

            yield MlflowClient(address)
    except ImportError as error:
        raise UsageError(
            f"{place} is MLflow's, which needs {error.name}. Install Nightbook's 'mlflow' extra."
        ) from error
    except Exception as error:  # its stores raise errors of many libraries
        raise NightbookError(f"MLflow cannot read {place}: {error}. Give a run where MLflow has put it.") from error


def _in_database(path: Path) -> list[Tracked]:
    address = f"sqlite:///{path.resolve()}"
    with _mlflow(address, path) as client:
        runs = client.search_runs([one.experiment_id for one in client.search_experiments()], order_by=["start_time"])
    return [Tracked(f"{path}/{run.info.run_name}", partial(_of_mlflow, address, run.info.run_id, path)) for run in runs]


def _of_mlflow(address: str, run: str, place: Path) -> list[Scalar]:
    with _mlflow(address, place) as client:
        points = [point for name in client.get_run(run).data.metrics for point in client.get_metric_history(run, name)]
    return sorted((Scalar(one.timestamp, one.step, one.key, one.value) for one in points), key=lambda one: one[:2])


def _of_wandb(path: Path) -> list[Scalar]:
    try:
        from google.protobuf.message import DecodeError
        from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined,unused-ignore]
    except ImportError as error:
        raise UsageError(f"{path} is W&B's, which needs wandb. Install Nightbook's 'wandb' extra.") from error
    found: list[Scalar] = []
    try:
        for history in (Record.FromString(content).history for content in _wandb_records(path)):
            row = {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in history.item}
            values = {
                name: float(value)
                for name, value in row.items()
                if type(value) in (int, float) or value in ("NaN", "Infinity", "-Infinity")
            }
            step = int(values.get("_step", history.step.num))
            found += [Scalar(0.0, step, name, value) for name, value in values.items() if not name.startswith("_")]
    except (DecodeError, ValueError) as error:
        raise NightbookError(f"{path} is a damaged W&B file: {error}. Copy it again.") from error
    return found


def _wandb_records(path: Path) -> Iterator[bytes]:
    """The wandb package can decode a record, but has no Python code that splits a file into records."""
    with path.open("rb") as file:
        if not file.read(_HEAD).startswith(b":W&B"):
            raise ValueError("it has another header")
        parts = b""
        while True:
            if (left := -file.tell() % _BLOCK) < _HEAD:
                file.read(left)
            if len(head := file.read(_HEAD)) < _HEAD:
                return
            _, length, kind = struct.unpack("<IHB", head)
            if len(part := file.read(length)) < length:  # it is still being written
                return
            parts += part
            if kind in (1, 4):  # a whole record, or its last part
                yield parts
                parts = b""
