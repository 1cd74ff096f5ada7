"""TensorBoard's scalars. A run is a folder: a file for each launch, and subfolders for some of its series."""

import struct
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from nightbook.errors import NightbookError
from nightbook.logs.structured.scalars import Scalar
from nightbook.store import roles

_MAX_EVENT = 2**28
_FILES = "*tfevents*"


def runs_in(root: Path) -> dict[Path, dict[Path, str]]:
    """For each run's folder, the folders of its event files, with what the names of their scalars become."""
    folders = sorted({path.parent for path in root.rglob(_FILES) if path.is_file()})
    runs: dict[Path, dict[Path, str]] = {}
    for folder in folders:
        tags = _first_tags(folder)
        home, naming = _place(folder, tags) if folder != root else (root, "{}")
        if not (folder.parent in folders and _only_summarises(tags)):
            runs.setdefault(home if home.is_relative_to(root) else root, {})[folder] = naming
    return runs


def scalars_of(parts: dict[Path, str]) -> list[Scalar]:
    found = []
    for folder, naming in parts.items():
        events = (event for path in _files(folder) for event in _read(path))
        found += [one._replace(name=naming.replace("{}", one.name)) for one in scalars_in(events)]
    return sorted(found, key=lambda one: one.time) if len(parts) > 1 else found


def scalars_in(events: Iterable[Any]) -> list[Scalar]:
    """A launch with `purge_step` takes back what was written from that step on."""
    found: list[Scalar] = []
    for event in events:
        if event.HasField("session_log") and event.session_log.status == event.session_log.START:
            found = [one for one in found if one.step < event.step]
        for value in event.summary.value:
            tensor = value.tensor
            packed = struct.unpack("<f", tensor.tensor_content) if len(tensor.tensor_content) == 4 else ()
            numbers = [*tensor.float_val, *tensor.double_val, *packed]
            numbers = [value.simple_value] if value.HasField("simple_value") else numbers
            if len(numbers) == 1 and not value.tag.startswith("_hparams_"):
                found.append(Scalar(event.wall_time, event.step, value.tag, numbers[0]))
    return found


def events_in(stream: Any, name: str) -> Iterator[Any]:
    """Each record is its length, a checksum, the event and a checksum; the last may be unfinished."""
    from google.protobuf.message import DecodeError
    from tensorboardX.proto import event_pb2

    damaged = NightbookError(f"{name} is a damaged TensorBoard file. Copy it again.")
    while len(header := stream.read(12)) == 12:
        if (length := struct.unpack("<Q", header[:8])[0]) > _MAX_EVENT:
            raise damaged
        if len(record := stream.read(length + 4)) < length + 4:
            return
        try:
            yield event_pb2.Event.FromString(record[:-4])
        except DecodeError as error:
            raise damaged from error


def _files(folder: Path) -> list[Path]:
    """In the order of their launches. Their names tell only the second."""
    paths = filter(Path.is_file, folder.glob(_FILES))
    return sorted(paths, key=lambda path: ([event.wall_time for event in islice(_read(path), 1)], path.name))


def _read(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        yield from events_in(file, str(path))


def _first_tags(folder: Path) -> list[str]:
    return [value.tag for path in _files(folder) for event in islice(_read(path), 200) for value in event.summary.value]


def _only_summarises(tags: list[str]) -> bool:
    """As what `add_hparams` writes: the settings, and one value of each metric."""
    return any(tag.startswith("_hparams_") for tag in tags) and len(set(tags)) == len(tags)


def _place(folder: Path, tags: list[str]) -> tuple[Path, str]:
    """The run that a folder belongs to, and how its scalars are named there."""
    if len(set(tags)) == 1:  # `add_scalars` puts each series under one tag, in `Loss_val` or `Loss/val`
        tag = tags[0]
        if folder.name.startswith(f"{tag.replace('/', '_')}_"):
            return folder.parent, folder.name
        if folder.parent.as_posix().endswith(f"/{tag}"):
            return folder.parents[tag.count("/") + 1], f"{tag}/{folder.name}"
    if folder.name.lower() in roles.HELD_OUT:
        return folder.parent, f"{folder.name}/{{}}"
    return (folder.parent if folder.name.lower() in ("train", "training") else folder), "{}"
