"""What a checkpoint computes again is what it computed before."""

import re
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nightbook.probes.audit.context import Scene
from nightbook.probes.audit.rule import Rule
from nightbook.probes.observe import fingerprints, private, source_lines
from nightbook.probes.observe.nested import tensors_in
from nightbook.probes.observe.private import Args, Kwargs

_ROUND_OFF = 0.05  # of an output's size: more than another kernel in bfloat16 moves it, and less than dropout does

_Outputs = defaultdict[Hashable, list[Tensor]]


class Recomputing(Rule):
    NAME = "checkpointing"

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._steps: list[_Outputs] = [defaultdict(list)]  # a graph may outlive one step, as a GAN's does
        self._places: dict[Hashable, str] = {}
        self._compared = 0
        self._found = False
        self._sure_from: int | None = None  # the step from which all outputs have been kept, once it recomputes

    def layer_returned(self, layer: nn.Module, output: Any) -> None:
        self._keep(layer, output)

    def layer_recomputed(self, layer: nn.Module, output: Any) -> None:
        self._compare(layer, output)

    def function_returned(self, name: str, args: Args, kwargs: Kwargs, result: Any) -> None:
        if "dropout" in name:
            (self._compare if self.scene.observer.in_backward else self._keep)(name, result)

    def stepped(self, before: dict[Tensor, Tensor]) -> None:
        self._steps = [self._steps[-1], defaultdict(list)]

    def held(self) -> str:
        return f"{self._compared:,} outputs that were computed again were as before." if self._compared else ""

    def _keep(self, source: Hashable, output: Any) -> None:
        if (not self.scene.passes or self._sure_from is not None) and not private.is_evaluating():
            for tensor in _first(output):
                self._steps[-1][source, tensor.shape].append(fingerprints.sample(tensor))
                if source not in self._places:
                    self._places[source] = source_lines.line()

    def _compare(self, source: Hashable, output: Any) -> None:
        steps = self.scene.observer.steps
        if self._sure_from is None:
            self._sure_from = steps + 2 if self.scene.passes else 0
        for tensor in _first(output) if steps >= self._sure_from and not self._found else ():
            if earlier := [values for step in self._steps for values in step.get((source, tensor.shape), ())]:
                self._compared += 1
                values = fingerprints.sample(tensor)
                with private.unobserved():
                    gap = (torch.stack(earlier) - values).norm(dim=1).min()
                    self._found = bool(gap > _ROUND_OFF * values.norm()) and _in_checkpoint()
                if self._found:  # all that follows it differs too
                    name = self.scene.name(source) if isinstance(source, nn.Module) else str(source)
                    problem = (
                        "gives another result when a checkpoint computes it again, so the gradient is not the loss's"
                    )
                    fix = (
                        "Keep preserve_rng_state on, draw from torch's own generator, and change no setting in between."
                    )
                    self.flag(name, problem, fix, self._places[source])


def _first(output: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(output) if tensor.is_floating_point() and not tensor.is_nested][:1]


def _in_checkpoint() -> bool:
    """Torch's, or one of the user's own. A solver's backward pass also calls layers, but on new inputs."""
    codes = (frame.f_code for frame in source_lines.frames())
    names = (Path(code.co_filename).name + getattr(code, "co_qualname", code.co_name) for code in codes)
    return any(re.search("checkpoint|recomput", name, re.IGNORECASE) for name in names)
