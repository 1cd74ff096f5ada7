"""Parameter values as people type them, on the command line or in YAML, and the types that their defaults give them.

Text without quotes is kept as it is until its default is known. YAML by itself would read `1.10` as 1.1, `010` as 8,
`12:30` as 750, and `1e-3` as text.
"""

import ast
import math
import re
from contextlib import suppress
from typing import Any

import yaml

MISFITS = (ValueError, TypeError, KeyError, OverflowError, RecursionError, yaml.YAMLError)
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_WORDS = {"True": True, "true": True, "False": False, "false": False, "None": None, "null": None}
_YAML_WORDS = {"": None, "~": None, "null": None} | {word: truth for word, truth in _TRUTH.items() if word.isalpha()}
_FLOAT = re.compile(r"[-+]?((\d*\.\d+|\d+\.|\d+(?=e))(e[-+]?\d+)?|\.?(inf|nan))", re.IGNORECASE | re.ASCII)
_SEQUENCES = (list, tuple, set)
_BARE_TAG = "!bare"


class Bare(str):
    """Text that stood without quotes, inside a list or a mapping."""


class InYaml(Bare):
    """The same in a YAML file, where `no` and `off` may mean False."""


class Quoted(str):
    """Text that stood in quotes in a YAML file."""


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        is_bare = kind is yaml.ScalarNode and implicit[0] and value != "<<"
        return _BARE_TAG if is_bare else super().resolve(kind, value, implicit)


class _FileLoader(_Loader):
    pass


_Loader.add_constructor(_BARE_TAG, lambda loader, node: Bare(node.value))
_FileLoader.add_constructor(_BARE_TAG, lambda loader, node: InYaml(node.value))
_FileLoader.add_constructor("tag:yaml.org,2002:str", lambda loader, node: Quoted(node.value))


def read_yaml(content: bytes) -> Any:
    """A file's lists and mappings, with each scalar still as text."""
    return yaml.load(content, _FileLoader)


def like(default: Any, value: Any) -> Any:
    """`value` in the type of `default`. It raises one of `MISFITS` if that cannot be."""
    if isinstance(default, bool):
        return _TRUTH[str(value).lower()]
    if isinstance(default, int):
        return _whole(str(value))
    if isinstance(default, float):
        return _float(str(value))
    if isinstance(default, str):
        if not _is_scalar(value):
            raise TypeError("not a string")
        return "" if value is None or (isinstance(value, InYaml) and _guessed(value) is None) else str(value)
    if isinstance(default, _SEQUENCES):
        return type(default)(_items(list(default), _sequence(value)))
    if isinstance(default, dict):
        return _mapping(default, _parsed(value) if isinstance(value, str) else value)
    if type(value) is str:  # from the command line, where brackets and commas may well be text
        with suppress(ValueError, SyntaxError, TypeError):
            return ast.literal_eval(value)
        return {"true": True, "false": False}.get(value, value)
    return _guessed(value)


def source(value: Any) -> str:
    """Python for a value. `from_source` reads it back."""
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{source(key)}: {source(item)}" for key, item in value.items()) + "}"
    if isinstance(value, _SEQUENCES) and value:
        ends = "[]" if isinstance(value, list) else "{}" if isinstance(value, set) else "()"
        comma = "," if ends == "()" and len(value) == 1 else ""
        return ends[0] + ", ".join(map(source, value)) + comma + ends[1]
    return repr(value if isinstance(value, (str, bytes, int, float, type(None), *_SEQUENCES)) else str(value))


def from_source(text: str) -> Any:
    return _guessed(_parsed(text))


def _whole(text: str) -> int:
    for base in (10, 0):
        with suppress(ValueError):
            return int(text, base)
    if not (number := float(text)).is_integer():
        raise ValueError("not a whole number")
    return int(number)


def _float(text: str) -> float:
    return float(re.sub(r"(?i)\.(?=inf|nan)", "", text))  # YAML writes .inf


def _guessed(value: Any) -> Any:
    """A value whose default gives no type."""
    if isinstance(value, dict):
        return {_guessed(key): _guessed(item) for key, item in value.items()}
    if isinstance(value, _SEQUENCES):
        return type(value)(map(_guessed, value))
    if not isinstance(value, Bare):
        return str(value) if isinstance(value, Quoted) else value
    if isinstance(value, InYaml) and value.lower() in _YAML_WORDS:
        return _YAML_WORDS[value.lower()]
    if re.fullmatch(r"[-+]?(0|[1-9][0-9]*(_[0-9]+)*|0x[0-9a-fA-F]+)", value):
        return int(value, 0)
    return _float(value) if _FLOAT.fullmatch(value) else _WORDS.get(value, str(value))


def _parsed(text: str) -> Any:
    """Lists, tuples and mappings, as Python writes them or as YAML does on one line."""
    text = text.strip()
    try:
        return _of_python(ast.parse(text, mode="eval").body, text)
    except SyntaxError:
        return yaml.load(text, _Loader)


def _of_python(node: ast.expr | None, text: str) -> Any:
    match node:
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
            kind = list if isinstance(node, ast.List) else tuple if isinstance(node, ast.Tuple) else set
            return kind(_of_python(item, text) for item in items)
        case ast.Dict(keys=keys, values=values):
            return {_of_python(key, text): _of_python(item, text) for key, item in zip(keys, values, strict=True)}
        case ast.Constant(value=str() | bytes() as quoted):
            return quoted
        case ast.Call(func=ast.Name(id="float"), args=[ast.Constant(value=str() as word)]):
            return Bare(word)
        case ast.Call(func=ast.Name(id="set"), args=[]):
            return set()
        case None:
            raise ValueError("** in a mapping")
    return Bare(ast.get_source_segment(text, node))


def _sequence(value: Any) -> list[Any]:
    """Its outer brackets may be left out."""
    if not isinstance(value, str):
        if not isinstance(value, _SEQUENCES):
            raise TypeError("not a list")
        return list(value)
    text = value.strip()
    if re.fullmatch(r"\([^()]*\)", text):
        text = text[1:-1]
    found = _parsed(f"[{text}]")
    return list(found[0]) if len(found) == 1 and isinstance(found[0], _SEQUENCES) and text[-1] != "," else found


def _items(examples: list[Any], items: list[Any]) -> list[Any]:
    """Items follow a default whose own are all of one type. Those of a mixed one go by their places."""
    if len({type(example) for example in examples}) == 1:
        placed = examples if len(examples) == len(items) else examples[:1] * len(items)
        return [like(example, item) for example, item in zip(placed, items, strict=True)]
    if len(examples) == len(items):
        return [_if_it_fits(example, item) for example, item in zip(examples, items, strict=True)]
    return _guessed(items)


def _mapping(default: dict[Any, Any], value: Any) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise TypeError("not a mapping")
    any_key, any_item = (
        next(iter(part)) if len({*map(type, part)}) == 1 else None for part in (default, default.values())
    )
    # JSON puts every key in quotes, and so does a run's record.
    keys = (_if_it_fits(any_key, Bare(key) if isinstance(key, str) and type(any_key) is int else key) for key in value)
    return {key: _if_it_fits(default.get(key, any_item), item) for key, item in zip(keys, value.values(), strict=True)}


def _if_it_fits(example: Any, value: Any) -> Any:
    """Inside a mapping, or a list of several types, a default is only a hint."""
    guess = _guessed(value)
    if example is None or guess is None or _is_scalar(example) != _is_scalar(value):
        return guess
    if isinstance(value, str) and not isinstance(value, Bare):
        return guess
    with suppress(*MISFITS):
        return like(example, value)
    return guess


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, (*_SEQUENCES, dict))
