"""Running unchanged code in float64."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nightbook.probes import portable
from nightbook.probes.private import Args, Kwargs

NARROW = (torch.float32, torch.float16, torch.bfloat16)
_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
# These look at a tensor, or reinterpret its bits, and must see it as it is.
_UNTOUCHED = {"__get__", "__set__", "__repr__", "__deepcopy__", "untyped_storage", "data_ptr", "element_size", "set_"}


class Widening(TorchFunctionMode):
    """Turns narrower tensors, dtypes and casts into float64. `around_backward` wraps each backward pass."""

    def __init__(self, around_backward: Callable[[Any, Callable[[], Any]], Any] | None = None) -> None:
        super().__init__()
        self._around_backward = around_backward

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _UNTOUCHED or (name == "view" and isinstance(args[-1], torch.dtype)):
            return func(*args, **kwargs)
        if func in _CASTS:
            return args[0].double()
        if name == "backward" and self._around_backward:
            return self._around_backward(args[0], partial(func, *args, **kwargs))
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or name in _AUGMENTED
        kept = 1 if in_place else 0
        args = (*args[:kept], *map(_wide, args[kept:]))
        kwargs = {key: value if key == "out" else _wide(value) for key, value in kwargs.items()}
        return _REPLACED.get(func, func)(*args, **kwargs)


_AUGMENTED = {"__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__"}


@contextmanager
def float64(around_backward: Callable[[Any, Callable[[], Any]], Any] | None = None) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with Widening(around_backward):
            yield
    finally:
        torch.set_default_dtype(before)


def _wide(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.double() if value.dtype in NARROW else value
    if isinstance(value, torch.dtype):
        return torch.float64 if value in NARROW else value
    if type(value) in (list, tuple):
        return type(value)(map(_wide, value))
    return torch.DoubleTensor if value is torch.FloatTensor else value


def _interpolate(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Torch resizes uint8 in fixed point, in a way that depends on the instruction set."""
    if input.dtype != torch.uint8:
        return functional.interpolate(input, *args, **kwargs)
    return functional.interpolate(input.double(), *args, **kwargs).round().clamp(0, 255).to(torch.uint8)


def _fake_quantize(input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> Tensor:
    """The native operator rounds to float32."""
    levels = torch.round(input.detach() / scale) + zero_point
    quantized = (levels.clamp(quant_min, quant_max) - zero_point) * scale
    return quantized + (input - input.detach()) * ((levels >= quant_min) & (levels <= quant_max))


def _fake_quantize_channels(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    shape = [-1 if dim == axis % input.dim() else 1 for dim in range(input.dim())]
    return _fake_quantize(input, scale.reshape(shape), zero_point.reshape(shape), quant_min, quant_max)


_REPLACED: dict[Any, Callable[..., Tensor]] = {
    **portable.REPLACED,
    functional.interpolate: _interpolate,
    torch.fake_quantize_per_tensor_affine: _fake_quantize,
    torch.fake_quantize_per_channel_affine: _fake_quantize_channels,
}
