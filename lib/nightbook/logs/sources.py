"""A log's lines, whatever holds them: text, gzip, one JSON document, or TensorBoard's events."""

import gzip
import json
import struct
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from io import BufferedReader
from itertools import chain, islice
from typing import Any

from nightbook.errors import NightbookError

PIECE = 2**21
MAX_JSON = 2**25  # a larger document is read line by line, as text
_MAX_EVENT = 2**28
_GZIP = b"\x1f\x8b"


def pieces(file: BufferedReader, name: str) -> Iterator[bytes]:
    try:
        stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        if b"brain.Event:" in stream.peek(64)[:64]:
            yield from _lines(_events(stream, name))
            return
        head = stream.read(PIECE)
        if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")):
            head += stream.read(MAX_JSON - PIECE)
            if rows := _json_rows(head):
                yield from _lines(rows)
                return
        yield from (head[start : start + PIECE] for start in range(0, len(head), PIECE))
        yield from iter(partial(stream.read, PIECE), b"")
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


def _events(stream: Any, name: str) -> Iterator[dict[str, Any]]:
    """Scalars. Each record is its length, a checksum, the event and a checksum; the last may be unfinished."""
    from google.protobuf.message import DecodeError
    from tensorboardX.proto import event_pb2

    damaged = NightbookError(f"{name} is a damaged TensorBoard file. Copy it again.")
    while len(header := stream.read(12)) == 12:
        if (length := struct.unpack("<Q", header[:8])[0]) > _MAX_EVENT:
            raise damaged
        if len(record := stream.read(length + 4)) < length + 4:
            return
        try:
            event = event_pb2.Event.FromString(record[:-4])
        except DecodeError as error:
            raise damaged from error
        for value in event.summary.value:
            tensor = value.tensor
            packed = struct.unpack("<f", tensor.tensor_content) if len(tensor.tensor_content) == 4 else ()
            scalars = (
                [value.simple_value]
                if value.HasField("simple_value")
                else [*tensor.float_val, *tensor.double_val, *packed]
            )
            if len(scalars) == 1:
                yield {"global_step": event.step, "tag": value.tag, "value": scalars[0]}
