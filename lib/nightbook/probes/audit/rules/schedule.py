"""A schedule drives the optimizer that trains, and is stepped as it was sized."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler
from torch.optim.optimizer import Optimizer

from nightbook.probes.audit.context import Scene
from nightbook.probes.audit.rule import Rule
from nightbook.probes.observe import source_lines

_ENOUGH = 4  # steps, to tell once a batch from once an epoch


@dataclass
class _Schedule:
    place: str
    steps: int  # that its optimizer had made before it
    per_batch: bool


class Schedules(Rule):
    NAME = "schedule"

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._schedules: dict[LRScheduler, _Schedule] = {}
        self._steps: Counter[Optimizer] = Counter()

    def schedule_made(self, schedule: LRScheduler, steps_per_epoch: int) -> None:
        self._schedules[schedule] = _Schedule(source_lines.line(), self._steps[schedule.optimizer], steps_per_epoch > 1)

    def schedule_stepped(self, schedule: LRScheduler, epoch: Any) -> None:
        name = type(schedule).__name__
        if isinstance(epoch, Tensor | float) and float(epoch) % 1 and name not in ("LambdaLR", "CosineAnnealingLR"):
            problem = "is stepped with a number that it takes for the epoch"
            self.flag(name, problem, "Only ReduceLROnPlateau takes a metric. Call step() with no argument.")

    def gradients_given(self, optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
        self._steps[optimizer] += 1
        if any(float(group.get("lr") or 0) < 0 for group in optimizer.param_groups):
            self.flag("the learning rate", "is below zero", "Let the schedule end at zero, or size it for all steps.")

    def conclude(self) -> None:
        for schedule, made in self._schedules.items():
            name, steps, epoch = (
                type(schedule).__name__,
                self._steps[schedule.optimizer] - made.steps,
                schedule.last_epoch,
            )
            if made.per_batch and steps >= _ENOUGH and 2 * epoch < steps:
                problem = f"is sized in batches, but has been stepped {epoch} times in {steps} of them"
                self.flag(name, problem, "Call its step() after each optimizer step.", made.place)
            elif isinstance(schedule, CosineAnnealingLR) and epoch > schedule.T_max + 1 and epoch >= steps > 0:
                problem = "is stepped past its T_max, so the learning rate rises again"
                self.flag(name, problem, "Step it once an epoch, or give T_max in steps.", made.place, "suspect")
            elif epoch > 1 and not self._steps[schedule.optimizer] and self._trained_by_another(schedule.optimizer):
                problem = "drives an optimizer that makes no step, while another one trains its weights"
                self.flag(name, problem, "Build it on the optimizer that trains.", made.place)

    def _trained_by_another(self, optimizer: Optimizer) -> bool:
        """A wrapper may share its groups with the optimizer inside it."""
        groups = {id(group) for other, steps in self._steps.items() if steps for group in other.param_groups}
        own = [group for group in optimizer.param_groups if id(group) not in groups]
        return len(own) == len(optimizer.param_groups) and any(
            p in self.scene.trained for g in own for p in g["params"]
        )

    def held(self) -> str:
        stepped = any(self._steps[one.optimizer] and one.last_epoch > 0 for one in self._schedules)
        return "The schedule drove the optimizer that trains." if stepped else ""
