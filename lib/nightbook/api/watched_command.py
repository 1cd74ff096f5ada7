"""Running an unchanged command with a probe attached to each of its Python processes."""

import json
import math
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nightbook.api.command import execute, filled
from nightbook.api.watching import Training, all_halted
from nightbook.attach import process, programs, trackers
from nightbook.attach.process import News
from nightbook.errors import NightbookError, Unreplayable
from nightbook.logs.reading import Reader, read_log

_SITE = Path(process.__file__).with_name("site")
_PYTHONS = ("python", "python3", "torchrun", "accelerate")
_LOSSES_WITHOUT_TORCH = 5  # printed before any torch model has run, they show that it trains with something else


@dataclass
class Command(Training):
    """A shell `line` that runs in the folder `home`. Its scratch files go beside its `output`."""

    line: str
    home: Path
    output: Path
    device: str
    noun = "command"

    def watch(self, probe: str, steps: int, **settings: Any) -> list[News]:
        status, heard, last_words = self._run(probe=probe, steps=steps, **settings)
        if problem := next((news["problem"] for news in heard if news.get("problem")), ""):
            raise Unreplayable(problem)
        if not status:
            return heard
        failure = next((news["failure"] for news in heard if news.get("failure") and probe != "audit"), "")
        if heard:  # as it is written, does it fail too?
            status, _, own_words = self._run(probe="none", steps=steps)
            last_words = own_words if status else last_words
        if status:
            known = "" if heard else _crash_in(self.output)
            raise NightbookError(
                f"The command ended with status {status}. {known or f'The end of its output: {last_words}'}"
            )
        how = "under the audit" if probe == "audit" else "in float64"
        raise Unreplayable(failure or f"It runs as it is written, but {how} it ends with: {last_words}")

    def _run(self, **settings: Any) -> tuple[int | None, list[News], str]:
        """Its status, None if it was stopped; what its processes told; and the end of its output."""
        with (
            tempfile.TemporaryDirectory(prefix="probe-", dir=self.output.parent.resolve()) as scratch,
            filled(self.line, 0, self.device, Path(scratch)) as (line, variables),
        ):
            variables |= _attaching(Path(scratch))
            variables[process.VARIABLE] = json.dumps({"folder": scratch, "parent": os.getpid(), **settings})
            line = re.sub(r"(?<![\w$])PYTHONPATH=", lambda found: f"{found[0]}{shlex.quote(str(_SITE))}:", line)
            self.output.write_bytes(b"")
            status, _ = execute(line, self.home, variables, _follower(scratch, self.output), show=False)
            return status, process.heard(scratch), self.output.read_bytes()[-600:].decode(errors="replace").strip()


def _crash_in(output: Path) -> str:
    with suppress(NightbookError):
        return read_log(str(output)).record.error
    return ""


def _attaching(scratch: Path) -> dict[str, str]:
    """The environment that attaches the probes, also where a shell script sets a PYTHONPATH of its own."""
    (scratch / "bin").mkdir()
    for name in programs.NAMES:
        if real := shutil.which(name):
            start = f"import sys; sys.path += [{str(_SITE.parents[2])!r}]; import {programs.__name__} as p; p.main()"
            words = shlex.join([sys.executable, "-I", "-S", "-c", start, str(scratch), real])
            (scratch / "bin" / name).write_text(f'#!/bin/sh\nexec {words} "$@"\n')
            (scratch / "bin" / name).chmod(0o755)
    path = f"PYTHONPATH={shlex.quote(str(_SITE))}${{PYTHONPATH:+:$PYTHONPATH}}"
    return {
        **trackers.variables(str(scratch)),
        **{f"BASH_FUNC_{name}%%": f'() {{ {path} command {name} "$@"; }}' for name in _PYTHONS},
        "PATH": os.pathsep.join([str(scratch / "bin"), os.environ.get("PATH", os.defpath)]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")])),
        "PYTHONHASHSEED": "0",
    }


def _follower(scratch: str, output: Path) -> Callable[[bytes], bool]:
    reader = Reader(None, None, {})

    def follow(data: bytes) -> bool:
        with output.open("ab") as file:
            file.write(data)
        if not (heard := process.heard(scratch)):
            reader.scanner.feed(data)
            _, curve = reader.loss_so_far() or ("", None)
            return not curve or (len(curve.values) < _LOSSES_WITHOUT_TORCH and all(map(math.isfinite, curve.values)))
        return not all_halted(heard)

    return follow
