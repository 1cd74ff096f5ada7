"""Every patch of `GradScaler`, which scales a loss so that gradients in float16 do not vanish."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from torch.amp import GradScaler

from nightbook.probes.observe.private import around


def as_events(tell: Callable[..., None]) -> list[AbstractContextManager[Any]]:
    def unscaling(real: Callable[..., Any], scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        tell("gradients_to_be_unscaled", tensors)
        try:
            return real(scaler, optimizer, *args, **kwargs)
        finally:
            tell("gradients_changed", tensors)

    def updated(real: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        real(*args, **kwargs)
        tell("scaler_updated")

    return [
        *(around(GradScaler, name, unscaling) for name in ("unscale_", "step")),
        around(GradScaler, "update", updated),
    ]


def noting_scales(note: Callable[[float], None]) -> AbstractContextManager[Any]:
    """`note` is given the factor whenever a loss has been scaled."""

    def scale(real: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        scaled = real(scaler, outputs)
        note(scaler.get_scale())
        return scaled

    return around(GradScaler, "scale", scale)


def unfused() -> AbstractContextManager[Any]:
    """Every scaler unscales by itself, and does not leave that to a fused optimizer."""

    def step(real: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer._step_supports_amp_scaling = False
        return real(scaler, optimizer, *args, **kwargs)

    return around(GradScaler, "step", step)


def disabled() -> AbstractContextManager[Any]:
    """Every scaler is disabled, and is as it was built afterwards."""
    off = property(lambda _: False, lambda scaler, value: vars(scaler).update(_enabled=value))
    return mock.patch.object(GradScaler, "_enabled", off, create=True)
