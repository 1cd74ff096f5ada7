"""Replaying an unchanged command."""

from collections.abc import Sequence

from nightbook.checks.traces import calibration
from nightbook.errors import Unreachable
from nightbook.store.trace import Trace
from nightbook.watch.command import Command
from nightbook.watch.training import turns


class Probe:
    """Runs `command` for `steps` optimizer steps."""

    def __init__(self, command: Command, steps: int) -> None:
        self._command, self._steps = command, steps
        self.packages: dict[str, str] = {}  # that its training loaded
        self.absent = ""  # why there is nothing to replay

    def capture(self, stored: Sequence[Trace], *, always: bool, if_changed: bool) -> tuple[list[Trace], str]:
        traces, problem = calibration.capture(self._replay, stored, always=always, if_changed=if_changed)
        return traces, problem and f"The command cannot be replayed. {problem}"

    def _replay(self, jitter_seed: int | None) -> list[Trace]:
        try:
            heard = self._command.watch("replay", self._steps, jitter_seed=jitter_seed)
        except Unreachable as why:
            self.absent = f"The command cannot be replayed. {why}"
            return []
        self.packages = {name: version for news in heard for name, version in news.get("packages", {}).items()}
        traces = []
        for number, turn in enumerate(turns(heard), 1):
            for news in turn:
                name = (f"rank {news['rank']}" if news["ranks"] > 1 else "command") + f"#{number}" * (number > 1)
                traces.append(Trace.model_validate({**news["report"], "name": name}))
        if not traces:
            self.absent = f"{self._command.nothing_in(heard)}, so there is nothing to replay."
        return traces
