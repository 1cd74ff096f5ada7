"""Where the labels are the inputs shifted by one, no output depends on a later token."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from nightbook.probes.audit.context import Scene
from nightbook.probes.audit.rule import Rule
from nightbook.probes.observe import private, settings_as_text, source_lines
from nightbook.probes.observe.dropout import without_dropout
from nightbook.probes.observe.nested import tensors_in
from nightbook.probes.observe.private import Args, Kwargs
from nightbook.probes.parity.passes import Step

_ENOUGH = 8  # labels that must be the next token, for that to be no chance
_FLOOR = 1e-4  # of the outputs' size; a convolution by Fourier transform leaks its round-off


@dataclass
class _Task:
    """A call that predicts the next token."""

    call: Step
    tokens: Tensor
    time_first: bool
    labelled: Tensor  # by row and position
    classes: int


class Causality(Rule):
    NAME = "causality"

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._tasks: dict[tuple[nn.Module, int], list[_Task]] = {}  # by how far the labels are ahead
        self._places: dict[nn.Module, str] = {}
        self._causal: list[str] = []

    def loss_called(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
        given = settings_as_text.by_name(function, args, kwargs)
        if function.__name__ not in ("cross_entropy", "nll_loss") or private.is_evaluating() or self.scene.sharded:
            return
        scores, labels = given["input"], given["target"]
        if labels.is_floating_point() or scores.ndim < 2:
            return
        for model, call in list(self.scene.calls.items())[-2:]:
            for shift in (1, 0, 2) if (model, 1) not in self._tasks else ():
                with private.unobserved():
                    tasks = list(_tasks(call, labels, given.get("ignore_index", -100), scores.shape[1], shift))
                if tasks:
                    self._tasks[model, shift], self._places[model] = tasks, source_lines.line()
                    break

    def experiment(self) -> None:
        for (model, shift), tasks in self._tasks.items():
            if shift != 1 and (model, 1) in self._tasks:  # a further head
                continue
            leaks: list[float] = []
            for task in tasks:
                with suppress(Exception):  # another token may be no valid input
                    leaks += self._leak(model, task)
            name, place = self.scene.name(model), self._places[model]
            # One causal input is enough: a source that is to be copied is the labels too, and may be seen whole.
            if not all(leaks) and shift == 1:
                self._causal.append(name)
            elif not all(leaks):
                which = "the token that it has just read" if shift == 0 else "the token after the next"
                self.flag(name, f"is causal, but each label is {which}", "Shift the labels once.", place, "suspect")
            elif leaks and shift == 1:
                problem = "predicts the next token, but its outputs depend on later tokens, so it can read its labels"
                self.flag(
                    name, problem, "Mask the future: is_causal=True, a triangular mask, or padding on the left.", place
                )

    def held(self) -> str:
        return f"No output of {' or '.join(self._causal)} depends on a later token." if self._causal else ""

    def _leak(self, model: nn.Module, task: _Task) -> list[float]:
        """How far earlier outputs move with later tokens, or 0. Nothing, if that input decides no output."""
        rows = task.tokens.T if task.time_first else task.tokens
        row = int(task.labelled.sum(1).argmax())
        labelled = task.labelled[row].nonzero().flatten().tolist()  # a prompt before them may be seen whole
        kinds = rows.unique()
        others = kinds[(torch.searchsorted(kinds, rows.contiguous()) + 1) % len(kinds)]

        def scores(changed: Any) -> Tensor:
            tokens = rows.clone()
            tokens[changed] = others[changed]
            return self._scores(model, task, tokens)[row]

        plain, leaks = scores(slice(0, 0)), []
        for last in {labelled[0], labelled[len(labelled) // 2 - 1]}:
            gap = (scores((row, slice(last + 1, None))) - plain).abs()
            if gap.any():
                leaks.append(float(gap[: last + 1].max()))
        if any(leaks):  # experts that share a batch, and a model with a memory, move without any leak
            noise = float((scores(torch.arange(len(rows)) != row) - plain).abs().max())
            leaks = [leak * (leak > max(10 * noise, _FLOOR * float(plain.std()))) for leak in leaks]
        return [max(leaks)] if leaks else []

    def _scores(self, model: nn.Module, task: _Task, rows: Tensor) -> Tensor:
        """By row, position and class."""
        tokens, call = rows.T.contiguous() if task.time_first else rows, task.call
        given = private.map_tensors(lambda one: tokens if one is task.tokens else one, (call.inputs, call.keywords))
        with self.scene.aside(model), private.Operators(without_dropout(private.call)):
            outputs = tensors_in(replace(call, inputs=given[0], keywords=given[1]).forward(model))
        found = next(one for one in outputs if one.is_floating_point() and one.numel() == tokens.numel() * task.classes)
        if found.shape[-1] != task.classes:
            found = found.movedim(1, -1)
        if found.ndim == 3 and found.shape[:2] != tokens.shape:
            found = found.transpose(0, 1)
        found = found.reshape(*tokens.shape, -1).float().nan_to_num(0, 0, 0)
        return found.transpose(0, 1) if task.time_first else found


def _tasks(call: Step, labels: Tensor, ignored: int, classes: int, shift: int) -> Iterator[_Task]:
    for tokens in tensors_in((call.inputs, call.keywords)):
        if tokens.ndim != 2 or tokens.dtype not in (torch.int64, torch.int32) or not tokens.numel():
            continue
        for time_first, rows in ((False, tokens), (True, tokens.T)):
            if rows.shape[1] > shift and labels.numel() in (rows.numel(), rows[:, 1:].numel()):
                by_row = labels.reshape(-1, len(rows)).T if time_first else labels.reshape(len(rows), -1)
                if (labelled := _ahead(rows, by_row.to(rows.device), ignored, shift)) is not None:
                    yield _Task(call, tokens, time_first, labelled, classes)


def _ahead(rows: Tensor, labels: Tensor, ignored: int, shift: int) -> Tensor | None:
    """By row and position, where the label is the token `shift` places on. None unless every label is."""
    length = rows.shape[1] - max(shift, 1)
    labels = labels[:, :length]
    counted = (labels != ignored) & (labels >= 0)
    follows = counted & (labels == rows[:, shift : shift + length])
    new = follows & (rows[:, :length] != rows[:, 1 : 1 + length])
    wrong = (counted & ~follows).sum(1)  # the end of a row may be labelled, and yet be padded in the inputs
    return follows if new.sum() >= _ENOUGH and wrong.max() <= 1 and 4 * wrong.sum() <= new.sum() else None
