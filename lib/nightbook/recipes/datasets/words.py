"""Text in Penn Treebank's layout: a folder with a train, a valid and a test file."""

import re
from pathlib import Path

from nightbook.errors import DataError

END_OF_LINE = "<eos>"
UNKNOWN = "<unk>"
MAX_BYTES = 2**30
_SPLITS = {"train": "train(ing)?", "valid": "val(id(ation)?)?|dev", "test": "test"}


def find_splits(root: Path) -> dict[str, Path]:
    """Files such as `ptb.train.txt`, `Valid.txt` or `wiki.test.tokens`. A split with no file is left out."""
    found: dict[str, Path] = {}
    for split, names in _SPLITS.items():
        pattern = re.compile(rf"([^.].*[._-])?({names})\.(txt|tokens)", re.IGNORECASE)
        # Mikolov's archive also has each file spelt out by character.
        paths = [p for p in sorted(root.iterdir()) if pattern.fullmatch(p.name) and ".char." not in p.name]
        if len(paths) > 1:
            raise DataError(f"{root} has several {split} files: {', '.join(path.name for path in paths)}. Keep one.")
        if paths:
            found[split] = paths[0]
    return found


def read_words(path: Path) -> list[str]:
    """The words of a file. A line ends in `<eos>`; blank lines are passed over."""
    if path.stat().st_size > MAX_BYTES:
        raise DataError(f"{path} is over the limit of 1 GiB. Use a part of it.")
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeError as error:
        raise DataError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    return [word for line in lines if line.strip() for word in (*line.split(), END_OF_LINE)]


def read_splits(root: Path) -> dict[str, list[str]]:
    """The words of the train, valid and test files, in that order."""
    paths = find_splits(root)
    if missing := [split for split in _SPLITS if split not in paths]:
        raise DataError(f"{root} has no {' or '.join(missing)} text. Add ptb.{missing[0]}.txt or {missing[0]}.txt.")
    return {split: read_words(path) for split, path in paths.items()}
