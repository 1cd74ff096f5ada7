"""Replaying an unchanged command: starting it with the probes attached, and collecting what its processes saw."""

import json
import math
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nightbook.api.command import execute, filled
from nightbook.attach import process, programs, trackers
from nightbook.attach.vault import Vault
from nightbook.checks import calibration
from nightbook.errors import NightbookError, Unreplayable
from nightbook.logs.reading import Reader
from nightbook.store.trace import Trace

OUTPUT_FILE = "replay.log"

_SITE = Path(process.__file__).with_name("site")
_PYTHONS = ("python", "python3", "torchrun", "accelerate")
_LOSSES_WITHOUT_TORCH = 5  # printed before any torch model has run, they show that it trains with something else

News = dict[str, Any]  # from one process


class Probe:
    """Runs `command` in `suite` for `steps` optimizer steps. Its output and its scratch files go into `folder`."""

    def __init__(self, command: str, suite: Path, folder: Path, device: str, steps: int) -> None:
        self._command, self._suite, self._folder, self._device, self._steps = command, suite, folder, device, steps
        self.packages: dict[str, str] = {}  # that its training loaded
        self.absent = ""  # why there is nothing to replay

    def capture(self, stored: Sequence[Trace], *, always: bool, if_changed: bool) -> tuple[list[Trace], str]:
        traces, problem = calibration.capture(self._replay, stored, always=always, if_changed=if_changed)
        return traces, problem and f"The command cannot be replayed. {problem}"

    def _replay(self, jitter_seed: int | None) -> list[Trace]:
        status, heard, last_words = self._run(float64=True, jitter_seed=jitter_seed)
        if problem := next((news["problem"] for news in heard if news.get("problem")), ""):
            raise Unreplayable(problem)
        if status:
            failure = next((news["failure"] for news in heard if news.get("failure")), "")
            if heard:  # as it is written, does it fail too?
                status, _, own_words = self._run(float64=False, jitter_seed=None)
                last_words = own_words if status else last_words
            if status:
                raise NightbookError(f"The command ended with status {status}. The end of its output: {last_words}")
            raise Unreplayable(failure or f"It runs as it is written, but in float64 it ends with: {last_words}")
        self.packages = {name: version for news in heard for name, version in news.get("packages", {}).items()}
        traces = _named([(news, Trace.model_validate(news["trace"])) for news in heard if news.get("trace")])
        if not traces:
            what = "makes no optimizer step with PyTorch" if heard else "does not train with PyTorch"
            self.absent = f"The command {what}, so there is nothing to replay."
        return traces

    def _run(self, *, float64: bool, jitter_seed: int | None) -> tuple[int | None, list[News], str]:
        """Its status, None if it was stopped; what its processes told; and the end of its output."""
        with tempfile.TemporaryDirectory(prefix="probe-", dir=self._folder.resolve()) as scratch:
            settings = {"steps": self._steps, "float64": float64, "jitter_seed": jitter_seed, "parent": os.getpid()}
            command, variables = filled(self._command, 0, self._device, Path(scratch))
            variables |= _attaching(Path(scratch)) | {process.VARIABLE: json.dumps({"folder": scratch, **settings})}
            command = re.sub(r"(?<![\w$])PYTHONPATH=", lambda found: f"{found[0]}{shlex.quote(str(_SITE))}:", command)
            output = self._folder / OUTPUT_FILE
            output.write_bytes(b"")
            try:
                status, _ = execute(command, self._suite, variables, _follower(Path(scratch), output), show=False)
            finally:
                Vault(scratch).remove_new_weights(str(self._suite))
            return status, _heard(Path(scratch)), output.read_bytes()[-600:].decode(errors="replace").strip()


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


def _follower(scratch: Path, output: Path) -> Callable[[bytes], bool]:
    reader = Reader(None, None, {})

    def follow(data: bytes) -> bool:
        with output.open("ab") as file:
            file.write(data)
        if not (heard := _heard(scratch)):
            reader.scanner.feed(data)
            _, curve = reader.loss_so_far() or ("", None)
            return not curve or sum(map(math.isfinite, curve.values)) < _LOSSES_WITHOUT_TORCH
        halted = [news for news in heard if news.get("halted")]
        return not any(news.get("problem") or len(halted) >= news["ranks"] for news in halted)

    return follow


def _heard(scratch: Path) -> list[News]:
    return sorted((json.loads(path.read_bytes()) for path in scratch.glob("*.news")), key=lambda n: n.get("began", 0))


def _named(found: list[tuple[News, Trace]]) -> list[Trace]:
    """Those that made a step, by rank. Where a shell line trains several times, later ones are numbered."""
    named: list[tuple[int, int, Trace]] = []
    for news, trace in found:
        if trace.steps:
            turn = 1 + sum(rank == news["rank"] for _, rank, _ in named)
            trace.name = (f"rank {news['rank']}" if news["ranks"] > 1 else "command") + f"#{turn}" * (turn > 1)
            named.append((turn, news["rank"], trace))
    return [trace for *_, trace in sorted(named, key=lambda item: item[:2])]
