"""Loading weights does load them."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from nightbook.probes.audit.context import Scene
from nightbook.probes.audit.rule import Rule
from nightbook.probes.observe import source_lines

_LOAD = "load_state_dict"


class Restoring(Rule):
    NAME = "restoring"

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._taken = WeakTensorKeyDictionary()  # for each tensor of a state dict: its module, and the steps by then
        self._empty: weakref.WeakKeyDictionary[nn.Module, tuple[str, str]] = weakref.WeakKeyDictionary()
        self._seen = False

    def state_saved(self, module: nn.Module, state: Mapping[str, Any]) -> None:
        for value in state.values():
            if isinstance(value, Tensor):
                self._taken[value] = weakref.ref(module), self.scene.observer.steps

    def state_loaded(self, module: nn.Module, state: Mapping[str, Any], missing: list[str], unused: list[str]) -> None:
        self._seen = True
        taken = [self._taken.get(value) for value in state.values() if isinstance(value, Tensor)]
        live = all(one and one[0]() is module and one[1] < self.scene.observer.steps for one in taken)
        if taken and live and not self.scene.sharded and self.scene.trains(module):
            problem = "restores nothing, since that state dict shares the model's memory, and has trained on with it"
            self.flag(_LOAD, problem, "Keep copy.deepcopy(model.state_dict()).")
        self._empty.pop(module, None)  # code may try one form of the keys after another
        if problem := _unmatched(state, missing, unused):
            self._empty[module] = problem, source_lines.line()

    def conclude(self) -> None:
        for module, (problem, place) in self._empty.items():
            if any(layer in self.scene.names.modules for layer in module.modules()):
                self.flag(_LOAD, problem, "Rename the keys, and let strict=True show what is left.", place)

    def held(self) -> str:
        return "The state dicts that were loaded fitted their models." if self._seen else ""


def _unmatched(state: Mapping[str, Any], missing: list[str], unexpected: list[str]) -> str:
    """A few keys that are left over are usual, as those of a new head."""
    if not (missing and unexpected) or len(unexpected) < len(state):
        return ""
    return f"loads nothing, since no key fits: it has {unexpected[0]}, and the model {missing[0]}"
