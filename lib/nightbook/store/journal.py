"""A file to which a running job appends each logged point, so that its curves survive a crash."""

import json
from contextlib import suppress
from pathlib import Path

from nightbook.store.record import Curve, Step

JOURNAL_FILE = ".curves"


class Journal:
    def __init__(self, folder: Path) -> None:
        (folder / JOURNAL_FILE).unlink(missing_ok=True)  # an earlier journal must not write into this one
        self._file = (folder / JOURNAL_FILE).open("wb")
        self._quoted: dict[str, str] = {}

    def add(self, name: str, step: Step, value: float, flush: bool = True) -> None:
        quoted = self._quoted.get(name) or self._quoted.setdefault(name, json.dumps(name))
        self._file.write(f"{step} {value!r} {quoted}\n".encode())
        if flush:
            self._file.flush()


def recover(folder: Path) -> dict[str, Curve]:
    """The curves so far. A last line that was cut short is left out."""
    curves: dict[str, Curve] = {}
    with suppress(FileNotFoundError):
        for line in (folder / JOURNAL_FILE).read_text().split("\n")[:-1]:
            step, value, quoted = line.split(" ", 2)
            curve = curves.get(quoted) or curves.setdefault(quoted, Curve())
            curve.steps.append(json.loads(step))
            curve.values.append(float(value))
    return {json.loads(quoted): curve for quoted, curve in curves.items()}
