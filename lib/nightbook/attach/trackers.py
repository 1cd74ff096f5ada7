"""Keeping a probed command from reporting to a team's experiment trackers."""

from __future__ import annotations

import os
from typing import Any

from nightbook.attach.imports import when_imported, wrap


def variables(folder: str) -> dict[str, str]:
    """MLflow has no switch, so it gets a store in `folder`."""
    store = f"file://{os.path.join(folder, 'mlruns')}"
    return {
        "WANDB_MODE": "disabled",
        "MLFLOW_TRACKING_URI": store,
        "MLFLOW_REGISTRY_URI": store,
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }


def silence(folder: str) -> None:
    """Also where the command line or the script itself names a mode or a server."""
    os.environ.update(variables(folder))
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # of the team's store
        os.environ.pop(name, None)
    store = os.environ["MLFLOW_TRACKING_URI"]

    def wandb(package: Any) -> None:
        wrap(package, "init", lambda real, *args, **kwargs: real(*args, **{**kwargs, "mode": "disabled"}))
        wrap(package, "login", lambda real, *args, **kwargs: False)

    def mlflow(module: Any) -> None:
        for name in ("set_tracking_uri", "set_registry_uri"):
            wrap(module, name, lambda real, *args, **kwargs: real(store))
        for name in ("_resolve_tracking_uri", "_resolve_registry_uri"):  # every client goes through these
            wrap(module, name, lambda real, *args, **kwargs: store)

    when_imported("wandb", wandb)
    for name in ("mlflow", "mlflow.tracking._tracking_service.utils", "mlflow.tracking._model_registry.utils"):
        when_imported(name, mlflow)
