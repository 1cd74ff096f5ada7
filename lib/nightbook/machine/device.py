"""Choosing the device. A broken driver must never turn into a green night on the CPU."""

import os
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import pynvml

from nightbook.errors import NightbookError

_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"


def nvidia_gpus() -> tuple[list[str], str]:
    """The names of the GPUs that NVIDIA's driver reports, and its version."""
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [pynvml.nvmlDeviceGetName(handle) for handle in handles], pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError:
        return [], ""


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, as entries of CUDA_VISIBLE_DEVICES."""
    count, allowed = len(nvidia_gpus()[0]), os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is None or not count:
        return [str(number) for number in range(count)]
    entries = (entry.strip() for entry in allowed.split(","))
    return list(dict.fromkeys(takewhile(lambda entry: entry and not entry.startswith("-"), entries)))


def system_shows_gpu() -> bool:
    """Whether this machine has an NVIDIA GPU. The PCI bus shows one even when the driver does not load."""
    if nvidia_gpus()[0] or any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    for slot in Path("/sys/bus/pci/devices").glob("*"):
        with suppress(OSError):
            vendor, kind = ((slot / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA_VENDOR) and kind.startswith(_DISPLAY_CLASS):
                return True
    return False


def choose(asked: str, problem_with: Callable[[str], str] | None = None) -> str:
    """The device for `asked`, which is `auto`, `cpu`, `cuda` or `cuda:N`, in a program that can use a GPU.

    `problem_with` tries a device out with torch, and says why it failed. Without it, the driver is asked.
    """
    if asked == "cpu":
        return asked
    wanted = "cuda" if asked == "auto" else asked
    problem = problem_with(wanted) if problem_with else "" if visible_gpus() else "the driver shows none"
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
