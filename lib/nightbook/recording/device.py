"""Choosing the device. A broken driver must never turn into a green night on the CPU."""

from contextlib import suppress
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


def choose(asked: str, uses_torch: bool) -> str:
    """The device for `asked`, which is `auto`, `cpu`, `cuda` or `cuda:N`."""
    if asked == "cpu":
        return asked
    if not uses_torch:
        if asked != "auto" and not nvidia_gpus()[0]:
            raise NightbookError(f"{asked} was asked for, but the driver shows no GPU. Check nvidia-smi.")
        return "cpu" if asked == "auto" else asked
    from nightbook.recording.probes import devices

    wanted = "cuda" if asked == "auto" else asked
    problem = devices.problem_with(wanted)
    if not problem:
        return wanted
    if asked == "auto" and not system_shows_gpu():
        return "cpu"
    situation = "This machine has a GPU" if asked == "auto" else f"{asked} was asked for"
    raise NightbookError(
        f"{situation}, but torch cannot use it: {problem}. Check nvidia-smi and the torch build, "
        "or run on the CPU with --device cpu."
    )
