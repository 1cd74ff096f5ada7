"""Keeping a Python process from replacing weights. It writes to a shadow of the file, and reads that back."""

from __future__ import annotations

import builtins
import io
import os
import shutil
import sys
from collections.abc import Callable
from typing import Any

from nightbook.attach.imports import when_imported, wrap
from nightbook.attach.vault import Vault, files_in

Real = Callable[..., Any]
_WRITES = os.O_WRONLY | os.O_RDWR


def _text(path: Any) -> str:
    """Empty for a descriptor or an open file."""
    return os.fsdecode(path) if isinstance(path, (str, bytes, os.PathLike)) else ""


class Guard:
    def __init__(self, vault: Vault) -> None:
        self._vault = vault
        self._kept: set[str] = set()  # folders that the process believes it has removed

    def install(self) -> None:
        for owner, names, handle in (
            (builtins, ["open"], self._opened),
            (io, ["open"], self._opened),
            (os, ["open"], self._opened_by_flags),
            (os, ["remove", "unlink"], self._removed),
            (os, ["rename", "replace"], self._renamed),
            (os, ["link", "symlink"], self._linked),
            (os, ["mkdir"], self._made_folder),
            (shutil, ["rmtree"], self._removed_tree),
        ):
            for name in names:
                wrap(owner, name, handle)
        when_imported("torch.serialization", self._guard_torch)
        when_imported("safetensors", self._guard_safetensors)
        sys.addaudithook(self._refuse)

    def to_write(self, path: Any, *, keep: bool = False) -> Any:
        """With `keep`, the shadow begins as a copy."""
        if not (name := _text(path)):
            return path
        if not self._vault.protects(name):
            self._vault.note(name)
            return path
        shadow = self._vault.shadow(name)
        if keep and not os.path.exists(shadow):
            shutil.copyfile(name, shadow)
        return shadow

    def to_read(self, path: Any) -> Any:
        return shadow if _text(path) and os.path.exists(shadow := self._vault.shadow(_text(path))) else path

    def _guard_torch(self, serialization: Any) -> None:
        """These open their files in C++."""
        wrap(serialization, "_open_zipfile_writer", lambda real, path: real(self.to_write(path)))
        wrap(serialization, "load", lambda real, f, *args, **kwargs: real(self.to_read(f), *args, **kwargs))
        when_imported("torch.jit._script", lambda script: self._guard_method(script.RecursiveScriptModule))

    def _guard_method(self, scripted: Any) -> None:
        save = scripted.save
        scripted.save = lambda module, f, **kwargs: save(module, self.to_write(f), **kwargs)

    def _guard_safetensors(self, package: Any) -> None:
        def save(real: Real, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
            return real(tensors, self.to_write(filename), *args, **kwargs)

        wrap(package, "serialize_file", save)
        wrap(package, "safe_open", lambda real, filename, *args, **kw: real(self.to_read(filename), *args, **kw))

    def _opened(self, real: Real, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        writes = bool(set(mode) & set("wax+"))
        return real(self.to_write(file, keep="w" not in mode) if writes else self.to_read(file), mode, *args, **kwargs)

    def _opened_by_flags(self, real: Real, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None:
            path = self.to_write(path, keep=True) if flags & _WRITES else self.to_read(path)
        return real(path, flags, *args, **kwargs)

    def _removed(self, real: Real, path: Any, **kwargs: Any) -> None:
        if kwargs.get("dir_fd") is not None or not self._vault.protects(_text(path)):
            real(path, **kwargs)

    def _removed_tree(self, real: Real, path: Any, *args: Any, **kwargs: Any) -> None:
        if not self._vault.protects_any(_text(path)):
            real(path, *args, **kwargs)
        else:
            self._kept.add(os.path.abspath(_text(path)))

    def _renamed(self, real: Real, src: Any, dst: Any, **kwargs: Any) -> None:
        source, target, vault = _text(src), _text(dst), self._vault
        if not (vault.protects_any(source) or vault.protects_any(target)):
            moved = [target + path[len(source) :] for path in (source, *files_in(source)) if vault.is_new(path)]
            for path in moved:
                vault.note(path)
            real(src, dst, **kwargs)
            return
        for path in list(files_in(source)):
            place = target + path[len(source) :]
            os.makedirs(os.path.dirname(place) or ".", exist_ok=True)
            shutil.copyfile(path, place)
        (shutil.rmtree if os.path.isdir(source) else os.remove)(source)

    def _linked(self, real: Real, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        if not self._vault.protects(_text(dst)):
            real(src, dst, *args, **kwargs)

    def _made_folder(self, real: Real, path: Any, *args: Any, **kwargs: Any) -> None:
        name = _text(path)
        self._vault.note(name)
        try:
            real(path, *args, **kwargs)
        except FileExistsError:
            if not any(os.path.abspath(name).startswith(kept) for kept in self._kept):
                raise

    def _refuse(self, event: str, args: tuple[Any, ...]) -> None:
        """For what reaches a protected file by a way that is not redirected."""
        if event == "open":
            paths = args[:1] if args[2] & _WRITES else ()
        elif event == "os.rename" or event == "os.truncate":
            paths = args[:2]
        else:
            return
        for name in map(_text, paths):
            if name and self._vault.protects(name):
                raise PermissionError(f"A replay does not replace {name}. Give the script a fresh folder: {{out}}")
