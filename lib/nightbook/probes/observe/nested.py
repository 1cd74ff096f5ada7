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


def named_tensors(value: Any, path: str = "", *, objects: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Each after its place, such as `[logits]`. It looks into other `objects`, such as a cache, to that depth."""
    if isinstance(value, Tensor):
        yield path, value
    elif objects and not isinstance(value, Mapping | list | tuple | nn.Module | type):
        for name in [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]:
            if not name.startswith("__"):
                yield from named_tensors(getattr(value, name, None), f"{path}.{name}", objects=objects - 1)
    else:
        for key, part in _parts(value):
            yield from named_tensors(part, f"{path}[{key}]", objects=objects)


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, list | tuple):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    return ()
