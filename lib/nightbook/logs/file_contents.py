"""What a log's file holds, told by its first bytes: text, gzip, one JSON document, or TensorBoard's events."""

import gzip
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import nullcontext
from io import BytesIO
from pathlib import Path
from typing import Any

from nightbook.errors import NightbookError, UsageError
from nightbook.logs.structured import json_documents, tensorboard
from nightbook.logs.structured.scalars import Scalar
from nightbook.logs.text import number_lists

PIECE = 2**21
MAX_JSON = 2**25  # a larger document is read line by line, as text
_UTF16 = re.compile(rb"(?:[ -~]\0){12}")
_GZIP = b"\x1f\x8b"


def of(path: str | Path, name: str) -> Iterator[bytes | list[Scalar]]:
    """Pieces of text, or scalars. The path `-` is standard input."""
    file: Any
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else open(path, "rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
            if b"brain.Event:" in stream.peek(64)[:64]:
                yield tensorboard.scalars_in(tensorboard.events_in(stream, name))
            else:
                yield from _text(stream, name)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise NightbookError(
            f"{name} is a damaged gzip file: {error}. Copy it again, or pipe in zcat's output."
        ) from error
    except OSError as error:
        raise UsageError(f"{name} cannot be read: {error.strerror}. Give a log file.") from error


def _text(stream: Any, name: str) -> Iterator[bytes]:
    head = stream.read(PIECE)
    if len(head) < PIECE and (named := number_lists.with_names(head, name)):
        head = named
    elif head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")):
        head += stream.read(MAX_JSON - PIECE)
        head = json_documents.as_json_lines(head) or head
    start = BytesIO(head)
    while piece := start.read(PIECE) or stream.read(PIECE):
        if b"\0" in piece and _UTF16.search(piece):  # PowerShell 5 writes it, also onto the end of a UTF-8 file
            raise NightbookError(f"{name} is UTF-16, at least in part. Save all of it as UTF-8.")
        yield piece
