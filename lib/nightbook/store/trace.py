"""A replay trace: two numbers for each tensor of a few float64 training steps."""

from typing import Literal

from nightbook.store.files import Model

Phase = Literal[
    "initialisation", "input", "forward", "loss", "gradient", "clipping", "buffer", "update", "evaluation", "logged"
]

# Norm, dot product with a fixed random vector, and tolerance (None: too noisy to check).
Entry = tuple[float, float, float | None]


class Section(Model):
    """The tensors of one phase of one step, in the order in which they were computed."""

    step: int
    phase: Phase
    entries: dict[str, Entry]


class Trace(Model):
    name: str = ""  # of the function; a second trace of one function is `train#2`
    draws: int  # calls of random operators
    calibrated: bool = False  # the tolerances include measured noise, so the trace can become a baseline
    sections: list[Section]

    @property
    def size(self) -> int:
        return sum(len(section.entries) for section in self.sections)

    @property
    def unchecked(self) -> int:
        return sum(tolerance is None for section in self.sections for _, _, tolerance in section.entries.values())
