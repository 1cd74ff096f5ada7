"""Float16 inference: converting a model, and the pieces of a latency sweep."""

import copy
import time
from collections.abc import Callable

import pynvml
import torch
from torch import Tensor, nn

from nightbook.errors import unknown
from nightbook.recipes import models

# Each with its input size.
SWEEP: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "vgg16_224": (lambda: models.vgg16(224, 1000), 224),
    "resnet50_224": (lambda: models.create("resnet50"), 224),
    "vgg16_32": (lambda: models.vgg16(32, 10), 32),
    "resnet32_32": (models.resnet32, 32),
}


def to_half(model: nn.Module) -> nn.Module:
    """A copy for evaluation that takes and computes in float16. Batch norm keeps its float32 parameters."""
    half = copy.deepcopy(model).eval()
    for module in half.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.half()
    half.register_forward_pre_hook(_halve_input)
    return half


def _halve_input(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].half()


def sweep_model(name: str, device: str) -> tuple[nn.Module, int]:
    """A model to time, and its input size."""
    if name not in SWEEP:
        raise unknown("sweep model", name, SWEEP)
    build, size = SWEEP[name]
    return build().to(device).eval(), size


def temperature(device: str) -> int | None:
    """Degrees Celsius; None on a CPU, or where the driver does not tell."""
    if device == "cpu":
        return None
    try:
        return torch.cuda.temperature(device)
    except (pynvml.NVMLError, RuntimeError):
        return None


def cool_down(device: str, idle: int | None, margin: int = 10, patience: float = 60) -> None:
    """Wait until the GPU is within `margin` degrees of `idle`, since a hot one slows its clock."""
    deadline = time.monotonic() + patience
    while idle is not None and (temperature(device) or 0) > idle + margin and time.monotonic() < deadline:
        time.sleep(0.5)
