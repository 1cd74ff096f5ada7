"""Choosing the device. If a GPU is there and cannot be used, that is an error, and no reason to use the CPU."""

import os
import re
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import pynvml

from nightbook.errors import NightbookError

_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"
AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


class Gpu(NamedTuple):
    name: str
    uuid: str


def nvidia_gpus() -> tuple[list[Gpu], str]:
    """The GPUs that NVIDIA's driver lets us use, in its own order, and its version."""
    found = []
    try:
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # the count includes those that we have no permission for
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                found.append(Gpu(pynvml.nvmlDeviceGetName(handle), _uuid(handle)))
        return found, pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError:
        return [], ""


def _uuid(handle: object) -> str:
    """Only where GPUs are chosen by it."""
    return pynvml.nvmlDeviceGetUUID(handle) if "GPU-" in os.environ.get("CUDA_VISIBLE_DEVICES", "") else ""


def amd_gpus() -> list[str]:
    """The architectures of the AMD GPUs that this process may use. Without ROCm, a laptop's graphics do not count."""
    found = []
    for path in sorted(AMD_NODES.glob("*/properties")):
        with suppress(OSError):  # a container may not read those of other containers' GPUs
            properties = dict(re.findall(r"^(\w+) (\d+)$", path.read_text(), re.MULTILINE))
            if int(properties.get("simd_count", 0)):  # a CPU is a node too
                found.append(f"AMD gfx {properties.get('gfx_target_version', '')}")
    if not found or not (Path(os.environ.get("ROCM_PATH", "/opt/rocm")).is_dir() or _has_rocm_torch()):
        return []
    # The runtime's variable chooses first, and HIP's, or else CUDA's, chooses among the rest.
    hip = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    for allowed in (os.environ.get("ROCR_VISIBLE_DEVICES"), hip):
        if allowed is not None and found:
            found = [found[int(e) if e.isdigit() and int(e) < len(found) else 0] for e in _entries(allowed)]
    return found


def _has_rocm_torch() -> bool:
    with suppress(metadata.PackageNotFoundError):
        return "rocm" in metadata.version("torch")
    return False


def _entries(allowed: str) -> list[str]:
    entries = (entry.strip() for entry in allowed.split(","))
    return list(dict.fromkeys(takewhile(lambda entry: entry and not entry.startswith("-"), entries)))


def gpus_of(device: str) -> tuple[str, int]:
    """The name of the GPU that `device` means here, as far as the driver can say, and how many the process has."""
    gpus, entries = nvidia_gpus()[0], visible_gpus()
    place = int(device.partition(":")[2] or 0)
    if not gpus:
        names = amd_gpus()
        return "".join(names[place : place + 1]), 1 if ":" in device else len(names)
    entry = "".join(entries[place : place + 1])
    if entry.startswith("GPU-"):  # the start of a UUID will do
        gpus = [gpu for gpu in gpus if gpu.uuid.startswith(entry)] or gpus
    elif entry.isdigit() and os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        gpus = gpus[int(entry) : int(entry) + 1] or gpus
    # Otherwise CUDA numbers the fastest first, and the driver's numbers do not say which that is.
    return " or ".join(sorted({gpu.name for gpu in gpus})), 1 if ":" in device else len(entries)


def visible_gpus() -> list[str]:
    """The NVIDIA GPUs that this process may use, as entries of CUDA_VISIBLE_DEVICES."""
    count, allowed = len(nvidia_gpus()[0]), os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is None or not count:
        return [str(number) for number in range(count)]
    return _entries(allowed)


def system_shows_gpu() -> bool:
    """Whether this machine has a GPU. The PCI bus shows one of NVIDIA's even when the driver does not load."""
    if nvidia_gpus()[0] or amd_gpus() or any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    for slot in Path("/sys/bus/pci/devices").glob("*"):
        with suppress(OSError):
            vendor, kind = ((slot / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA_VENDOR) and kind.startswith(_DISPLAY_CLASS):
                return True
    return False


def usual_device() -> str:
    """`cuda` if the system or this Python's torch sees a GPU, and else `cpu`."""
    ask = [sys.executable, "-P", "-c", "import torch; raise SystemExit(not torch.cuda.is_available())"]
    return "cuda" if system_shows_gpu() or not subprocess.run(ask, capture_output=True).returncode else "cpu"


def choose(asked: str, problem_with: Callable[[str], str] | None = None) -> str:
    """The device for `asked`, which is `auto`, `cpu`, `cuda` or `cuda:N`, in a program that can use a GPU.

    `problem_with` tries a device out with torch, and says why it failed. Without it, the driver is asked.
    """
    if asked == "cpu":
        return asked
    wanted = "cuda" if asked == "auto" else asked
    problem = problem_with(wanted) if problem_with else "" if visible_gpus() or amd_gpus() else "the driver shows none"
    if not problem:
        return wanted
    if asked == "auto" and not system_shows_gpu():
        return "cpu"
    if not problem_with:
        raise NightbookError(f"A GPU is wanted, but {problem}. Check nvidia-smi, or give --device cpu.")
    situation = "This machine has a GPU" if asked == "auto" else f"The GPU {asked} was asked for"
    raise NightbookError(
        f"{situation}, but torch cannot use it: {problem}. Check nvidia-smi and the torch build, "
        "or run on the CPU with --device cpu."
    )
