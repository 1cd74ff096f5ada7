"""One side of `same`: what each step was given and did, in float64, and what could keep it from being compared."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from nightbook.probes.float64 import conditions
from nightbook.probes.float64.widening import NARROW, float64_throughout
from nightbook.probes.observe import private, settings_as_text
from nightbook.probes.observe.dropout import is_dropout, without_dropout
from nightbook.probes.observe.names import Names
from nightbook.probes.observe.nested import named_tensors, tensors_in
from nightbook.probes.observe.observer import Observer
from nightbook.probes.observe.private import Args, Call, Kwargs
from nightbook.probes.observe.probe import Probe
from nightbook.probes.replay.readings import Book, Page, read, read_update
from nightbook.probes.replay.tracer import built_outside

if TYPE_CHECKING:
    from nightbook.store.trace import Phase


class _Circumstances:
    """Of one step: see `store.probe_reports.Circumstances`."""

    def __init__(self) -> None:
        self.tokens: Counter[int] = Counter()
        self.sums = [0.0, 0.0]
        self.dropout: list[str] = []
        self.noise: list[str] = []
        self.batch_norms: list[str] = []
        self.resumed = False


class SameTracer(Probe):
    FLOAT64 = STEPS_COUNT_ON = True

    def __init__(self, observer: Observer, jitter_seed: int | None = None, dropout: bool = True) -> None:
        super().__init__(observer)
        self._jitter_seed, self._dropout, self._book = jitter_seed, dropout, Book()
        self._steps: defaultdict[int, _Circumstances] = defaultdict(_Circumstances)
        self._names: dict[Tensor, str] = {}

    @contextmanager
    def attached(self) -> Iterator[None]:
        observer = self._observer

        def first(served: Call) -> Call:
            def noting(operator: Any, args: Args, kwargs: Kwargs) -> Any:
                if observer.in_model:
                    self._note(operator, args, kwargs)
                # Torch's own numbers are the same in one piece or in several. Served weights are, on any shards.
                own = private.draws(operator, args, kwargs) and private.name_of(operator) not in ("normal_", "uniform_")
                return operator(*args, **kwargs) if own else served(operator, args, kwargs)

            if self._dropout:
                return noting
            return without_dropout(noting, lambda: observer.in_model or observer.in_backward)

        with (
            conditions.portable(self._jitter_seed, aside=False, first=first),
            float64_throughout(),
            self._observer.attached(),
        ):
            yield

    def close(self) -> None:
        self._observer.look_for_step_by_hand()

    def returned(self, value: Any) -> None:
        """What a function gave back. It is compared only if no step was made."""
        if self._observer.steps:
            return
        with private.unobserved():
            numbers = private.map_with_paths(lambda place, leaf: _as_tensor(leaf), value)
        for path, tensor in named_tensors(numbers):
            self._book.page(0, "logged").entries[f"result{path}"] = read([tensor])
            self._book.page(0, "logged").facts[f"result{path}"] = str([*tensor.shape])

    def report(self) -> dict[str, Any]:
        """In the shape of `store.probe_reports.SideReport`."""
        steps = [vars(self._steps[step]) for step in range(max(self._observer.steps, 1))]
        return {"trace": {"method": 2, "draws": 0, "sections": self._book.sections()}, "steps": steps}

    def model_called(self, model: nn.Module, args: Args, kwargs: Kwargs) -> None:
        first = next(iter(tensors_in(settings_as_text.by_name(model.forward, args, kwargs))), None)
        if first is None or first.grad_fn or private.is_evaluating() or first.is_nested:
            return
        step = self._steps[self._observer.steps]
        with private.unobserved():  # the order of the samples, and zeros that pad them, change none of these
            values = private.local(first).to_dense()
            if values.is_floating_point() or values.is_complex():
                step.sums = [
                    total + float(values.abs().double().pow(power).sum()) for power, total in enumerate(step.sums, 1)
                ]
            else:
                kinds, counts = values.long().unique(return_counts=True)
                step.tokens.update(dict(zip(kinds.tolist(), counts.tolist(), strict=True)))

    def gradients_given(self, optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
        private.unfuse(optimizer)
        self._name(parameters)
        self._page("update").facts |= settings_as_text.of_optimizer(optimizer, self._names.__getitem__)
        self._page("gradient").entries = {self._names[p]: read([] if p.grad is None else [p.grad]) for p in parameters}

    def stepped(self, before: dict[Tensor, Tensor]) -> None:
        self._name(list(before))
        for parameter, value in before.items():
            self._page("initialisation").entries[self._names[parameter]] = read([value])
            self._page("update").entries[self._names[parameter]] = read_update(parameter, value)

    def _name(self, parameters: Sequence[Tensor]) -> None:
        """Each optimizer's afresh, so that a model that was built again to resume has the names of the first."""
        if new := [parameter for parameter in parameters if parameter not in self._names]:
            names = Names(self._observer.modules)
            fresh = {parameter: names.of_parameter(parameter) for parameter in parameters}
            again = len(new) == len(parameters) and set(fresh.values()) <= set(self._names.values())
            self._steps[self._observer.steps].resumed |= again
            self._names |= fresh
            if narrow := [fresh[parameter] for parameter in new if parameter.dtype in NARROW]:
                raise built_outside(narrow[0])

    def _note(self, operator: Any, args: Args, kwargs: Kwargs) -> None:
        step = self._steps[self._observer.steps]
        if is_dropout(operator):
            step.dropout.append(f"{args[0].device.type} {[*args[0].shape]}")
        elif private.is_evaluating():
            return
        elif private.draws(operator, args, kwargs):
            step.noise.append(str([[*arg.shape] if isinstance(arg, Tensor) else arg for arg in args]))
        elif "batch_norm" in private.name_of(operator):
            is_instance_norm = len(args[0]) == 1  # which comes as a batch of one
            if private.arguments(operator, args, kwargs).get("training") and not is_instance_norm:
                step.batch_norms.append(str([*args[0].shape]))

    def _page(self, phase: "Phase") -> Page:
        return self._book.page(self._observer.steps, phase)


def _as_tensor(leaf: Any) -> Any:
    is_array = hasattr(leaf, "__array_interface__") and leaf.dtype.kind in "biufc"
    return (
        torch.as_tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None)
        if is_array or isinstance(leaf, int | float)
        else leaf
    )
