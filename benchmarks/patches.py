"""Ways to change a framework from outside, as a release of it might."""

import inspect
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

Patch = Callable[[], object]


def wrap(target: str, around: Callable[..., Any]) -> Patch:
    """Calls of `target`, a dotted name, go to `around(original, *args, **kwargs)`."""

    def patch() -> None:
        owner, _, name = target.rpartition(".")
        original = getattr(resolve_name(owner), name)
        setattr(resolve_name(owner), name, wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs)))

    return patch


def argument(target: str, **changes: Any) -> Patch:
    """Replace arguments of `target`. A function is given the old value."""

    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        for name, change in changes.items():
            bound.arguments[name] = change(bound.arguments[name]) if callable(change) else change
        return original(*bound.args, **bound.kwargs)

    return wrap(target, around)


def optimizer(name: str, **changes: Any) -> Patch:
    return argument(f"torch.optim.{name}.__init__", **changes)


def constant(module: str, name: str, value: object) -> Patch:
    return lambda: setattr(import_module(f"nightbook.recipes.{module}"), name, value)


def with_gradient(values: Tensor, factor: float) -> Tensor:
    """The same values, whose gradient is `factor` times too large."""
    return values.detach() + (values - values.detach()) * factor


def kernel(
    target: str, dtype: torch.dtype, factor: float, *, backward: bool = False, when: Callable[..., bool] | None = None
) -> Patch:
    """In one precision only, `target` or its gradient is off by `factor`."""

    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        first = result[0] if isinstance(result, tuple) else result
        if first.dtype != dtype or (when and not when(*args, **kwargs)):
            return result
        first = with_gradient(first, factor) if backward else first * factor
        return (first, *result[1:]) if isinstance(result, tuple) else first

    return wrap(target, around)
