"""Finding the tensors in nested tuples, lists, mappings and dataclasses."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found = []
    for _, part in _parts(value):
        found += [part] if isinstance(part, Tensor) else tensors_in(part)
    return found


def named_tensors(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each after its place, such as `[logits]`. Stored traces have these names."""
    if isinstance(value, Tensor):
        yield path, value
    for key, part in _parts(value):
        yield from named_tensors(part, f"{path}[{key}]")


def tensors_in_objects(value: Any, path: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    """Also those in a cache, a distribution or the like, to that `depth`. Each place is written as in Python."""
    if isinstance(value, Tensor):
        yield path, value
    elif depth and isinstance(value, Mapping | list | tuple):
        for key, part in _parts(value):
            yield from tensors_in_objects(part, f"{path}[{key!r}]", depth - 1)
    elif depth and not isinstance(value, nn.Module | type):
        for name in [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]:
            if not name.startswith("__"):
                yield from tensors_in_objects(getattr(value, name, None), f"{path}.{name}", depth - 1)


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, list | tuple):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    return ()
