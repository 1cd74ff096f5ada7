"""One JSON document, such as a trainer's state or a Keras history. Its records are then read as JSON Lines are."""

import json
from collections.abc import Iterator
from typing import Any


def as_json_lines(content: bytes) -> bytes:
    """Empty if it is no single document, or has no records."""
    try:
        lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in _rows_in(json.loads(content), "")]
    except (ValueError, RecursionError):
        return b""
    return "".join(lines).encode(errors="replace")


def _rows_in(node: Any, name: str) -> Iterator[dict[str, Any]]:
    """Records from a list of objects, or from an object of equally long lists, at any depth."""
    if isinstance(node, list):
        yield from (item for item in node if isinstance(item, dict))
    elif isinstance(node, dict):
        columns = {
            f"{name}{key}": items
            for key, items in node.items()
            if isinstance(items, list) and all(isinstance(item, int | float | None) for item in items)
        }
        for length in dict.fromkeys(map(len, columns.values())):
            alike = {key: items for key, items in columns.items() if len(items) == length}
            yield from (dict(zip(alike, row, strict=True)) for row in zip(*alike.values(), strict=True))
        for key, child in node.items():
            yield from _rows_in(child, f"{key}/")
