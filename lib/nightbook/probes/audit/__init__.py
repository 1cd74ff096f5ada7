"""The audit: rules that hold in any right training, watched over a few steps of the real one. A file has one rule."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from nightbook.probes.audit.context import Scene
from nightbook.probes.audit.rules.autocast import Casts
from nightbook.probes.audit.rules.causality import Causality
from nightbook.probes.audit.rules.checkpointing import Recomputing
from nightbook.probes.audit.rules.clipping import Clipping
from nightbook.probes.audit.rules.data import Loading
from nightbook.probes.audit.rules.evaluation import Evaluation
from nightbook.probes.audit.rules.gradients import Clearing
from nightbook.probes.audit.rules.loss import Losses
from nightbook.probes.audit.rules.loss_terms import Terms
from nightbook.probes.audit.rules.modes import Modes
from nightbook.probes.audit.rules.ranks import Ranks
from nightbook.probes.audit.rules.restoring import Restoring
from nightbook.probes.audit.rules.schedule import Schedules
from nightbook.probes.audit.rules.tying import Tying
from nightbook.probes.audit.rules.weights import Weights
from nightbook.probes.observe.observer import Observer

# A cause comes before what follows from it, since a verdict quotes the first finding.
_RULES = (
    Restoring, Casts, Losses, Terms, Clipping, Clearing, Recomputing, Modes, Evaluation, Causality, Loading, Tying,
    Schedules, Weights,
)  # fmt: skip


class Auditor:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._scene = observer, Scene(observer)
        self._rules = [rule(self._scene) for rule in _RULES]
        self._ranks = Ranks(self._scene)

    @contextmanager
    def attached(self) -> Iterator["Auditor"]:
        """Compiled code hides its layers, so it runs as it is written. Parity is the check for a compiler."""
        self._observer.listeners += [self._scene, *self._rules, self._ranks]
        with ExitStack() as hooks:
            for hook in (hook for rule in self._rules for hook in rule.hooks()):
                hooks.enter_context(hook)
            with torch.compiler.set_stance("force_eager"), self._observer.attached():
                yield self

    def close(self) -> None:
        self._observer.look_for_step_by_hand()
        self._ranks.look()
        with self._observer.telling_only():
            for rule in self._rules:
                rule.experiment()

    def report(self) -> dict[str, Any]:
        """In the shape of `store.probe_reports.AuditReport`."""
        flags = [flag for rule in self._rules for flag in rule.flags()]
        held = {rule.NAME: words for rule in self._rules if (words := rule.held())}
        broke = {rule.NAME: rule.broke for rule in self._rules if rule.broke}
        return {
            "steps": self._observer.steps,
            "flags": flags,
            "held": held,
            "broke": broke,
            "rank": self._ranks.report(),
        }
