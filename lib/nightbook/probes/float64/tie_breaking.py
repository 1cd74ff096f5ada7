"""Deciding ties the same way on every machine.

Values that are equal in exact arithmetic differ in their last bits, and which is larger depends on the kernel.
So operators that decide something look at values snapped to a 30-bit grid, and pass the real values on.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nightbook.probes.observe.private import Args, Call, Kwargs, arguments, name_of

GRID = 2.0**30


def settle_ties(inner: Call) -> Call:
    def handle(operator: Any, args: Args, kwargs: Kwargs) -> Any:
        rule = _RULES.get(name_of(operator))
        if rule and isinstance(args[0], Tensor) and args[0].dtype == torch.float64 and args[0].numel():
            return rule(operator, args, kwargs)
        return inner(operator, args, kwargs)

    return handle


def _snapped(values: Tensor) -> Tensor:
    """On a grid of 2^-30 of a typical magnitude. Masks such as -1e9 are not typical."""
    sizes = values.abs()
    sizes = sizes.masked_fill_(~(sizes < 1e6), 0)
    step = torch.exp2(torch.frexp(sizes.max()).exponent.double()).clamp_min(1e-200) / GRID
    snapped = (values / step).round_().mul_(step)
    return torch.where(snapped.isinf(), values, snapped)


def _mantissa_snapped(value: Any) -> Any:
    """With 30 significant bits."""
    if isinstance(value, float):
        return float(_mantissa_snapped(torch.tensor(value, dtype=torch.float64)))
    if not isinstance(value, Tensor) or value.dtype != torch.float64:
        return value
    dropped = 52 - 30
    bits = (value.view(torch.int64) + (1 << dropped - 1)) >> dropped << dropped
    return torch.where(value.isfinite(), bits.view(torch.float64), value)


def _to_whole(operator: Any, args: Args, kwargs: Kwargs) -> Any:
    values = args[0]
    snapped = torch.where(values.abs() < GRID, (values * GRID).round_().div_(GRID), values)
    in_place = name_of(operator).endswith("_")
    return operator(values.copy_(snapped) if in_place else snapped, *args[1:], **kwargs)


def _compare(operator: Any, args: Args, kwargs: Kwargs) -> Any:
    return operator(*map(_mantissa_snapped, args), **kwargs)


def _kink_gradient(operator: Any, args: Args, kwargs: Kwargs) -> Any:
    return operator(args[0], _snapped(args[1]), *args[2:], **kwargs)


def _max_pool(operator: Any, args: Args, kwargs: Kwargs) -> Any:
    pooled, indices = operator(_snapped(args[0]), *args[1:], **kwargs)
    axes = 3 if "3d" in name_of(operator) else 2
    return pooled.copy_(args[0].flatten(-axes).gather(-1, indices.flatten(-axes)).view(indices.shape)), indices


def _order(operator: Any, args: Args, kwargs: Kwargs) -> Any:
    """sort and topk. Equal values keep their order."""
    named, values = arguments(operator, args, kwargs), args[0]
    if values.dim() == 0 or "values" in named:
        return operator(*args, **kwargs)
    dim, descending = named["dim"], bool(named.get("descending", named.get("largest")))
    indices = torch.sort(_snapped(values), dim=dim, descending=descending, stable=True).indices
    if "k" in named:
        indices = indices.narrow(dim, 0, named["k"]).contiguous()
    return values.gather(dim, indices), indices


def _extreme(operator: Any, args: Args, kwargs: Kwargs) -> Any:
    """max and min along a dimension."""
    named, values = arguments(operator, args, kwargs), args[0]
    if "dim" not in named or kwargs or values.dim() == 0:
        return operator(*args, **kwargs)
    indices = operator(_snapped(values), named["dim"], True)[1]
    picked = values.gather(named["dim"], indices), indices
    return picked if named["keepdim"] else tuple(part.squeeze(named["dim"]) for part in picked)


def _position(operator: Any, args: Args, kwargs: Kwargs) -> Any:
    return operator(_snapped(args[0]), *args[1:], **kwargs)


_RULES: dict[str, Callable[[Any, Args, Kwargs], Any]] = {
    **dict.fromkeys(("round", "round_", "floor", "floor_", "ceil", "ceil_"), _to_whole),
    **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne"), _compare),  # all, or maximum's gradient would count twice
    **dict.fromkeys(
        (
            "threshold_backward",
            "hardtanh_backward",
            "leaky_relu_backward",
            "hardswish_backward",
            "hardsigmoid_backward",
        ),
        _kink_gradient,
    ),
    **dict.fromkeys(
        ("max_pool2d_with_indices", "max_pool3d_with_indices", "adaptive_max_pool2d", "adaptive_max_pool3d"), _max_pool
    ),
    **dict.fromkeys(("sort", "topk"), _order),
    **dict.fromkeys(("max", "min"), _extreme),
    **dict.fromkeys(("argmax", "argmin"), _position),
}
