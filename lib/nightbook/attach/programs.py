"""Stands in for `cp`, `mv` and the like on a probed command's PATH. A call that would replace weights is skipped."""

import os
import sys

from nightbook.attach.vault import Vault, files_in

NAMES = ("cp", "mv", "rm", "ln", "rsync", "install", "mkdir")


def main() -> None:
    """The arguments are the vault's folder, the real program, and its own."""
    vault, program, arguments = Vault(sys.argv[1]), sys.argv[2], sys.argv[3:]
    name, paths = os.path.basename(program), [word for word in arguments if not word.startswith("-")]
    removed = paths if name == "rm" else paths[:-1] if name == "mv" else []
    written: list[str] = []
    if name == "mkdir":  # of a folder that `rm` had to leave
        arguments, written = ["-p", *arguments], paths
    elif name != "rm":
        for source in paths[:-1]:
            inside = os.path.isdir(paths[-1]) and not source.endswith("/.")
            places = [paths[-1], os.path.join(paths[-1], os.path.basename(source.rstrip("/")))][: 1 + inside]
            written += [os.path.normpath(f"{p}/{os.path.relpath(f, source)}") for p in places for f in files_in(source)]
    if any(map(vault.protects_any, removed)) or any(map(vault.protects, written)):
        return
    for path in written:
        vault.note(path)
    os.execv(program, [name, *arguments])
