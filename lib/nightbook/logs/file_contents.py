"""A log's lines, whatever holds them: text, gzip, one JSON document, or TensorBoard's events."""

import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from io import BufferedReader
from itertools import chain, islice
from typing import Any

from nightbook.errors import NightbookError
from nightbook.logs.structured import tensorboard
from nightbook.logs.text import number_lists

PIECE = 2**21
MAX_JSON = 2**25  # a larger document is read line by line, as text
_UTF16 = re.compile(rb"(?:[ -~]\0){12}")
_GZIP = b"\x1f\x8b"


def pieces(file: BufferedReader, name: str) -> Iterator[bytes]:
    try:
        stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        if b"brain.Event:" in stream.peek(64)[:64]:
            yield from of_scalars(tensorboard.scalars_in(tensorboard.events_in(stream, name)))
            return
        head = stream.read(PIECE)
        if len(head) < PIECE and (named := number_lists.with_names(head, name)):
            yield named
            return
        if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")):
            head += stream.read(MAX_JSON - PIECE)
            if rows := _json_rows(head):
                yield from _lines(rows)
                return
        first = (head[start : start + PIECE] for start in range(0, len(head), PIECE))
        yield from (_refuse_utf16(piece, name) for piece in chain(first, iter(partial(stream.read, PIECE), b"")))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise NightbookError(
            f"{name} is a damaged gzip file: {error}. Copy it again, or pipe in zcat's output."
        ) from error


def _lines(rows: Iterable[dict[str, Any]]) -> Iterator[bytes]:
    lines = (json.dumps(row, ensure_ascii=False).encode(errors="replace") + b"\n" for row in rows)
    return iter(lambda: b"".join(islice(lines, 10_000)), b"")


def _json_rows(content: bytes) -> list[dict[str, Any]]:
    try:
        return list(_rows_in(json.loads(content), ""))
    except (ValueError, RecursionError):
        return []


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
        yield from chain.from_iterable(_rows_in(child, f"{key}/") for key, child in node.items())


def of_scalars(scalars: Iterable[tensorboard.Scalar]) -> Iterator[bytes]:
    return _lines({"global_step": one.step, "tag": one.name, "value": one.value} for one in scalars)


def _refuse_utf16(piece: bytes, name: str) -> bytes:
    """PowerShell 5 writes it, also onto the end of a file that was UTF-8."""
    if b"\0" in piece and _UTF16.search(piece):
        raise NightbookError(f"{name} is UTF-16, at least in part. Save all of it as UTF-8.")
    return piece
