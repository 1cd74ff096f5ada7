"""Which files a probed command must not replace, and where its own versions go. Its processes share a folder."""

from __future__ import annotations

import hashlib
import io
import os
import re
from collections.abc import Iterator
from contextlib import suppress

_NAMED = re.compile(
    r"\.(pt|pth|ckpt|safetensors|bin|distcp|metadata|pkl|pickle|np[yz]|h5|hdf5|onnx|gguf|msgpack|model|weights)(\.\w+)?$",
    re.IGNORECASE,
)
_BEGINS = re.compile(rb"PK\x03\x04|\x80[\x02-\x05]|\x89HDF|.{4}\x00{4}\{\"", re.DOTALL)  # zip, pickle, safetensors
_SETTINGS = (".json", ".yaml", ".yml")  # a checkpoint's, where they lie beside weights


def holds_weights(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with suppress(OSError), io.FileIO(path) as file:
        return bool(_NAMED.search(path) or _BEGINS.match(file.read(10)))
    return bool(_NAMED.search(path))


def files_in(path: str) -> Iterator[str]:
    """The file itself, or all under a folder."""
    if os.path.isdir(path) and not os.path.islink(path):
        yield from (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    else:
        yield path


class Vault:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def protects(self, path: str) -> bool:
        """Whether it is a file of weights, or their settings, from before the command."""
        if os.path.abspath(path).startswith(self._folder) or not os.path.isfile(path) or self.is_new(path):
            return False
        if path.endswith(_SETTINGS):
            folder = os.path.dirname(os.path.abspath(path))
            return any(self.protects(os.path.join(folder, n)) for n in os.listdir(folder) if not n.endswith(_SETTINGS))
        return holds_weights(path) or holds_weights(os.path.realpath(path))

    def protects_any(self, path: str) -> bool:
        return any(map(self.protects, files_in(path)))

    def shadow(self, path: str) -> str:
        """Where the command's own version of a protected file is, or would be."""
        return self._entry("shadow", path)

    def is_new(self, path: str) -> bool:
        return os.path.exists(self._entry("new", path))

    def note(self, path: str) -> None:
        """Call it before the command makes `path`."""
        if not (os.path.lexists(path) or os.path.abspath(path).startswith(self._folder)):
            with suppress(OSError), io.FileIO(self._entry("new", path), "w") as entry:
                entry.write(os.fsencode(os.path.realpath(path)))

    def _entry(self, kind: str, path: str) -> str:
        return os.path.join(self._folder, f"{kind}-{hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()}")
