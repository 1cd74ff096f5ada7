"""A notebook's parameters cell, and values checked against it."""

import ast
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from nightbook.errors import UsageError, unknown

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_PATH_NAMES = ("data", "checkpoints", "path", "dir", "folder", "file")


class Special(NamedTuple):
    """A parameter that says where or how a run is made, and not what it computes. No baseline holds a run to it."""

    from_job: bool = False  # each job sets it, and `nightbook.start` applies it
    overrides: bool = False  # a run that changes it is no ordinary night


SPECIAL = {
    "profile": Special(from_job=True),
    "seed": Special(from_job=True, overrides=True),
    "device": Special(from_job=True),
    "deadline": Special(),
    "checkpoints": Special(),
    "confirm": Special(overrides=True),
}
FROM_JOB = [name for name, special in SPECIAL.items() if special.from_job]


def overrides(name: str) -> bool:
    """Whether a run with another value of this parameter is no ordinary night."""
    return name not in SPECIAL or SPECIAL[name].overrides


def defaults_in(source: str) -> dict[str, Any]:
    """The names that a parameters cell assigns, with their values. A value that is no literal reads as None."""
    python = "\n".join(line for line in source.splitlines() if not line.startswith(("%", "!")))
    found = {}
    for statement in ast.parse(python).body:
        match statement:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ):
                try:
                    found[name] = ast.literal_eval(value)
                except ValueError:
                    found[name] = None
    return found


def converted(values: Mapping[str, Any], defaults: Mapping[str, Any], recipe: str) -> dict[str, Any]:
    """`values` in the types of their defaults. An unknown name, or a value that does not fit, is refused."""
    result = {}
    for name, value in values.items():
        if name not in defaults:
            raise unknown(f"parameter of {recipe}", str(name), defaults)
        try:
            result[name] = _convert(value, defaults[name])
        except (ValueError, TypeError, KeyError, OverflowError, yaml.YAMLError) as error:
            raise UsageError(
                f"Parameter {name} of {recipe} cannot be {value!r}. "
                f"Give a value of the same type as its default, {defaults[name]!r}."
            ) from error
    return result


def anchored(name: str, value: Any) -> Any:
    """A path typed on the command line, made absolute, because the kernel runs in `notebooks/`."""
    if not isinstance(value, str) or value in ("", "download") or "://" in value:
        return value
    path = Path(value).expanduser()
    looks_like_path = ("/" in value or path.suffix) and len(value) < 255 and path.exists()
    return str(path.absolute()) if name.rpartition("_")[2] in _PATH_NAMES or looks_like_path else value


def _convert(value: Any, default: Any) -> Any:
    if isinstance(default, bool):
        return _TRUTH[str(value).lower()]
    if isinstance(default, int | float):
        number = float(str(value))
        if isinstance(default, float):
            return number
        if number != int(number):
            raise ValueError("not a whole number")
        return int(value) if str(value).isdigit() else int(number)
    if isinstance(default, str):
        if isinstance(value, list | dict):
            raise TypeError("not a string")
        return "" if value is None else str(value)
    if isinstance(default, list | tuple):
        items = yaml.safe_load(f"[{value.strip().strip('[]()')}]") if isinstance(value, str) else value
        alike = len({type(item) for item in default}) == 1
        return [_convert(item, default[0] if alike else None) for item in items]
    parsed = _parsed(value)
    if isinstance(default, dict) and not isinstance(parsed, dict):
        raise TypeError("not a mapping")
    return parsed


def _parsed(value: Any) -> Any:
    """A value whose default gives no type: a Python literal if it is one, else the text."""
    if not isinstance(value, str):
        return value
    try:
        return ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return {"true": True, "false": False}.get(value, value)
