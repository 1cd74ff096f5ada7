"""Classification sets: a folder a class, or lists of `path label`."""

import os
import re
from pathlib import Path

from nightbook.recipes.datasets.index import IMAGE_SUFFIXES, Index, Sample, is_litter, split_in

MAX_CLASSES = 30_000  # where nothing says how many there are
_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")
_SEPARATORS = " \t\u00a0,;|"
_LABEL = re.compile(r"([-+]?\d{1,18})(?:\.0+)?")


def read_folders(root: Path) -> Index | None:
    """`root/<split>/<class>/<image>`, or `root/<class>/<image>`."""
    index = Index(root, "folders")
    top = [entry for entry in index.entries(root) if entry.is_dir()]
    named = {split: entry for entry in top if (split := split_in(entry.name)) and entry.name.isalnum()}
    groups = {split: _class_folders(index, entry.path) for split, entry in named.items()} or {"train": top}
    files = {split: {folder.name: index.images(folder.path) for folder in found} for split, found in groups.items()}
    if not any(paths for split in files.values() for paths in split.values()):
        return None
    index.classes = list(files.get("train") or next(split for split in files.values() if split))
    labels = {name.casefold(): number for number, name in enumerate(index.classes)}
    labels |= {name: number for number, name in enumerate(index.classes)}
    for split, by_class in files.items():
        samples = index.splits[split] = []
        for name, paths in by_class.items():
            label = labels.get(name, labels.get(name.casefold()))
            for path in paths:
                if label is None:
                    index.findings.refuse("label_out_of_range", f"{index.name_of(path)} (no class {name} in train)")
                else:
                    samples.append(Sample(index.name_of(path), path, label))
    return index


def _class_folders(index: Index, split: str) -> list[os.DirEntry[str]]:
    entries = index.entries(split)
    for entry in entries:
        if not entry.is_dir():
            index.findings.handle("stray", index.name_of(entry.path))
    return [entry for entry in entries if entry.is_dir()]


def read_lists(path: Path, classes: int | None) -> Index | None:
    """One list file, or a folder with lists named after their splits. Paths are relative to the list."""
    index = Index(path if path.is_dir() else path.parent, "list")
    candidates = [path / entry.name for entry in index.entries(path) if entry.is_file()] if path.is_dir() else [path]
    rows: dict[str, list[tuple[str, str, str]]] = {}
    for file in candidates:
        split = split_in(file.stem) or ("train" if file == path or "list" in file.stem.lower() else None)
        if split and file.suffix.lower() in _LIST_SUFFIXES and not is_litter(file.name) and "label" not in file.stem:
            rows.setdefault(split, []).extend(_rows(index, file))
    if rows and path.is_file() and not any(rows.values()):
        index.findings.refuse("empty", path.name)
    elif not any(_is_image(name) for found in rows.values() for _, name, _ in found):
        return None
    names = index.listed_classes()
    trained = [int(match[1]) for _, _, label in rows.get("train", []) if (match := _LABEL.fullmatch(label))]
    # A label that training never saw, above all that it did, is a mistake in the list.
    limit = classes or len(names) or min(max(trained, default=MAX_CLASSES) + 1, MAX_CLASSES)
    for split, found in rows.items():
        samples = index.splits[split] = []
        for place, name, label in found:
            if not (match := _LABEL.fullmatch(label)):
                index.findings.refuse("bad_line", f"{place}: {f'{name} {label}'.strip()[:120]} (expected 'path label')")
            elif not 0 <= int(match[1]) < limit:
                index.findings.refuse("label_out_of_range", f"{name} ({place}: {label} is not in 0 to {limit - 1})")
            else:
                samples.append(Sample(name, os.path.join(index.root, name), int(match[1])))
    highest = max((sample.label for samples in index.splits.values() for sample in samples), default=-1)
    index.classes = names or [str(label) for label in range(classes or highest + 1)]
    return index


def _rows(index: Index, file: Path) -> list[tuple[str, str, str]]:
    """The place, path and label of each line. Titles and a header above the first path are passed over."""
    rows: list[tuple[str, str, str]] = []
    heading: list[tuple[str, str, str]] = []
    for number, line in index.lines(file):
        line = line.strip(_SEPARATORS)
        cut = max(map(line.rfind, _SEPARATORS))
        name, label = (line[:cut], line[cut + 1 :]) if cut >= 0 else (line, "")
        name = name.strip(_SEPARATORS).strip("\"'").replace("\\", "/").removeprefix("./")
        row = (f"{file.name} line {number}", name, label.strip("\"'"))
        (rows if rows or _is_image(name) or _is_image(row[2]) else heading).append(row)
    return rows or heading


def _is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)
