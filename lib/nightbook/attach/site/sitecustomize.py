"""Python imports this as it starts, since a probed command has this folder on its PYTHONPATH. Any Python 3 reads it."""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(name: str, folders: "list[str]") -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec and spec.loader:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
if "NIGHTBOOK_PROBE" in os.environ:
    # Only our own package: the others beside it belong to another environment.
    _load("nightbook", [os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))])
    importlib.import_module("nightbook.attach.process").begin()
_load("sitecustomize", sys.path)  # the user's own
