"""Text in Penn Treebank's layout: a folder with a train, a valid and a test file."""

import re
from pathlib import Path

from nightbook.errors import DataError
from nightbook.recipes.datasets.index import Index, read_text

END_OF_LINE = "<eos>"
UNKNOWN = "<unk>"
_SPLITS = {"train": "train(ing)?", "valid": "val(id(ation)?)?|dev", "test": "test"}


def _find_splits(root: Path) -> dict[str, Path]:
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


def read_corpus(root: Path) -> tuple[Index, dict[str, list[str]]] | None:
    """The index, which lists no samples, and each split's words. A line ends in `<eos>`; blank ones are left out."""
    paths = _find_splits(root)
    if not paths:
        return None
    index = Index(root, "text")
    index.entries(root)
    splits: dict[str, list[str]] = {}
    for split in _SPLITS:
        if split not in paths:
            index.findings.refuse("missing", f"ptb.{split}.txt or {split}.txt")
            splits[split] = []
            continue
        index.sources.append(str(paths[split]))
        lines = read_text(paths[split]).split("\n")
        splits[split] = [word for line in lines if line.strip() for word in (*line.split(), END_OF_LINE)]
        if not splits[split]:
            index.findings.refuse("empty", paths[split].name)
    return index, splits
