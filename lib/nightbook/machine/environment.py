"""The machine and the packages that a run used."""

import os
import platform
import re
import sys
from collections.abc import Iterable
from pathlib import Path

import psutil

from nightbook.machine.commits import commits
from nightbook.machine.device import nvidia_gpus
from nightbook.machine.facts import Environment

# Recorded whenever they are loaded, even if the notebook does not import them itself.
_NUMERICAL = (
    "torch", "torchvision", "timm", "triton", "numpy", "PIL", "sklearn", "jax", "jaxlib", "paddle", "tensorflow",
    "keras", "transformers", "lightning",
)  # fmt: skip


def cores() -> int:
    """The CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1


def describe(device: str, imported: Iterable[str], suite: Path, gpu: str = "") -> Environment:
    """`imported` names the notebook's own imports; `gpu` is the name that the framework gives to `device`."""
    names = sorted({*_NUMERICAL, *imported} - sys.stdlib_module_names)
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in names}
    return Environment(
        machine=machine(device, gpu),
        host=platform.node(),
        python=platform.python_version(),
        executable=sys.executable,
        system=f"{platform.system()} {platform.machine()}",
        driver=nvidia_gpus()[1] if device.startswith("cuda") else "",
        packages={name: str(version) for name, version in versions.items() if version},
        commits=commits(suite),
    )


def machine(device: str, gpu: str = "") -> str:
    """The kind of machine: its GPU's or CPU's model, and their count."""
    gpus = nvidia_gpus()[0] if device.startswith("cuda") else []
    gpu = gpu or next(iter(gpus), "")
    return _slug(f"{gpu} x{max(len(gpus), 1)}" if gpu else f"{_cpu_model()} x{cores()}")


def _cpu_model() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*:(.+)", info.read_text(), re.MULTILINE) if info.exists() else None
    return named[1] if named else platform.processor() or platform.machine()


def _slug(name: str) -> str:
    plain = re.sub(r"\((r|tm)\)|\bcpu\b|\bprocessor\b|@.*ghz", " ", name.lower())
    return "-".join(re.findall(r"[a-z0-9]+", plain))
