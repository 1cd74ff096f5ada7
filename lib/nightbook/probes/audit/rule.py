"""What every rule of the audit has."""

from typing import ClassVar, Literal

from nightbook.probes.audit.context import Scene
from nightbook.probes.observe import source_lines
from nightbook.probes.observe.events import Listener


class Rule(Listener):
    NAME: ClassVar[str]

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.broke = ""  # why it had to give up
        self._flags: dict[tuple[str, str], dict[str, str]] = {}

    def failed(self, error: Exception) -> None:
        """Code that one rule cannot follow must not end the training for the others."""
        self.broke = f"{error!r:.200}{f' at {place}' if (place := source_lines.line()) else ''}"
        self.scene.observer.listeners = [other for other in self.scene.observer.listeners if other is not self]

    def experiment(self) -> None:
        """Its own calls of the models, once the watched steps are over."""

    def conclude(self) -> None:
        """Flag what only all the steps together show."""

    def held(self) -> str:
        """What it found to be so, if nothing was flagged. Empty where the rule does not apply."""
        return ""

    def flag(
        self,
        subject: str,
        problem: str,
        fix: str,
        place: str | None = None,
        outcome: Literal["fail", "suspect"] = "fail",
    ) -> None:
        """`subject` and `problem` make a sentence. By default, the place is the user's line that is running."""
        if (subject, problem) not in self._flags:
            flag = {"rule": self.NAME, "outcome": outcome, "subject": subject, "problem": problem, "fix": fix}
            self._flags[subject, problem] = flag | {"place": source_lines.line() if place is None else place}

    def flags(self) -> list[dict[str, str]]:
        if not self.broke:
            self.conclude()
        return list(self._flags.values())


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
