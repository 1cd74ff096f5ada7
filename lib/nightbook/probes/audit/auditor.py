"""The audit's probe, which has all the rules."""

from collections.abc import Iterator
from contextlib import contextmanager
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
from nightbook.probes.observe.probe import Probe

# A cause comes before what follows from it, since a verdict quotes the first finding.
_RULES = (
    Restoring, Casts, Losses, Terms, Clipping, Clearing, Recomputing, Modes, Evaluation, Causality, Loading, Tying,
    Schedules, Weights,
)  # fmt: skip


class Auditor(Probe):
    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        scene = Scene(observer)
        self._rules, self._ranks = [rule(scene) for rule in _RULES], Ranks(scene)
        observer.listeners += [scene, *self._rules, self._ranks]

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Compiled code hides its layers, so it runs as it is written. Parity is the check for a compiler."""
        with torch.compiler.set_stance("force_eager"), self._observer.attached():
            yield

    def close(self) -> None:
        self._observer.look_for_step_by_hand()
        self._ranks.look()
        with self._observer.telling_only():
            for rule in self._rules:
                try:
                    rule.experiment()
                except Exception as error:
                    rule.failed(error)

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
