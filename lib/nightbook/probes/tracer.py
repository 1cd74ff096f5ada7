"""Collecting a trace through torch's global module and optimizer hooks."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from nightbook.probes.jitter import pattern
from nightbook.probes.names import Names
from nightbook.probes.private import Args, Kwargs, tensors_in, uncompiled, unobserved
from nightbook.probes.randomness import Unreplayable
from nightbook.probes.widening import NARROW
from nightbook.store.trace import Phase

MAX_STEPS = 64
_WEIGHT_ROUND_OFF = 1e-15  # an update is a difference of weights, and no finer than their last bits


@dataclass(frozen=True)
class Reading:
    norm: float
    dot: float
    resolution: float = 0.0


Readings = dict[tuple[int, Phase], dict[str, Reading]]


def read(tensors: Sequence[Tensor], shift: int = 0) -> Reading:
    """The norm of `tensors`, and their dot product with a fixed random vector. Infinite masks count as ±1."""
    square = dot = 0.0
    with unobserved():
        for index, tensor in enumerate(tensors):
            dense = tensor.to_dense() if tensor.is_sparse else tensor
            values = (torch.view_as_real(dense) if dense.is_complex() else dense).reshape(-1).double()
            size = float(values @ values)
            if not math.isfinite(size):
                values = values.nan_to_num(math.nan, 1.0, -1.0)
                size = float(values @ values)
            square += size
            dot += float(values @ pattern(len(values), values.device, (shift + index) * 101 % 9973))
    return Reading(math.sqrt(square), dot)


class Tracer:
    """A step is one call of an optimizer's `step`, with all that came since the one before."""

    def __init__(self) -> None:
        self.readings: Readings = {}
        self.step = 0
        self._names = Names()
        self._stack: list[nn.Module] = []
        self._model: nn.Module | None = None  # the outermost module with parameters that is running
        self._ran: dict[nn.Module, None] = {}  # in this step, in the order in which they returned
        self._live: set[Tensor] = set()  # the parameters of the models that ran in this step
        self._calls: Counter[tuple[int, Phase, str]] = Counter()
        self._stepping = 0
        self._before: dict[Tensor, Tensor] = {}

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            hooks.enter_context(register_module_forward_pre_hook(self._enter))
            hooks.enter_context(register_module_forward_hook(self._leave, always_call=True))
            hooks.enter_context(register_optimizer_step_pre_hook(self._before_step))
            hooks.enter_context(register_optimizer_step_post_hook(self._after_step))
            yield

    def logged(self, values: Mapping[str, Any]) -> None:
        """Tensors given to `run.log`. Plain numbers may be times, which never repeat."""
        for name, value in values.items():
            if isinstance(value, Tensor):
                self._add("logged", name, [value])

    def around_backward(self, loss: Any, backward: Callable[[], Any]) -> Any:
        self._add("loss", "loss", tensors_in(loss))
        result = backward()
        # From the loss back to the input, so that the first gradient to differ is the nearest to the fault.
        own = (p for module in reversed(self._ran) for p in module.parameters(recurse=False))
        gradients = self._section("gradient")
        for parameter in dict.fromkeys([*own, *self._names.parameters]):
            if parameter.grad is not None and parameter in self._live:
                gradients[self._names.of_parameter(parameter)] = read([parameter.grad])
        return result

    def _enter(self, module: nn.Module, args: Args) -> None:
        self._stack.append(module)
        if self._model is not None or uncompiled(module) is not module or next(module.parameters(), None) is None:
            return  # a loss or a transform by itself is seen through what it feeds
        self._model = module
        for parameter in self._names.adopt(module):
            if parameter.dtype in NARROW and parameter.requires_grad:
                raise _built_outside(self._names.parameters[parameter])
            self._section("initialisation")[self._names.parameters[parameter]] = read([parameter])
        self._live.update(module.parameters())
        if inputs := tensors_in(args):
            self._add(self._phase("input"), f"to {self._names.modules[module]}", inputs)

    def _leave(self, module: nn.Module, args: Args, output: Any) -> None:
        self._stack.pop()
        if self._model is None:
            return
        outermost = module is self._model and module not in self._stack
        if outermost:
            self._model = None
        if module not in self._names.modules:
            return
        self._ran.setdefault(module)
        if (outermost or not isinstance(module, nn.Sequential | nn.Identity)) and (tensors := tensors_in(output)):
            self._add(self._phase("forward"), self._names.modules[module], tensors)

    def _before_step(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        self._stepping += 1
        if self._stepping > 1:  # a wrapper, or a subclass, calls another `step`
            return None
        if self.step >= MAX_STEPS:
            raise Unreplayable(f"It takes over {MAX_STEPS} optimizer steps. Give run.replay a miniature of 3 or 4.")
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for group in optimizer.param_groups:
            group.update({option: False for option in ("fused", "capturable") if group.get(option)})
        for parameter in parameters:
            if parameter.dtype in NARROW:
                raise _built_outside(self._names.of_parameter(parameter))
        with unobserved():
            self._before = {parameter: parameter.clone() for parameter in parameters}

        def read_gradients() -> None:
            # In the models' order, so that regrouping the parameters changes nothing.
            ordered = dict.fromkeys([*(p for p in self._names.parameters if p in self._before), *parameters])
            self._add("clipping", "gradient given to the optimizer", [p.grad for p in ordered if p.grad is not None])

        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if not callable(closure):
            read_gradients()
            return None

        def traced_closure() -> Any:  # Lightning and L-BFGS run the backward pass inside `step`
            loss = closure()
            read_gradients()
            return loss

        return args[:1], kwargs | {"closure": traced_closure}

    def _after_step(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
        self._stepping -= 1
        if self._stepping:
            return
        for module in self._ran:
            if buffers := list(module.buffers(recurse=False)):
                self._section("buffer")[self._names.modules[module]] = read(buffers)
        for parameter, before in self._before.items():
            with unobserved():
                change, size = read([parameter - before]), float(before.norm())
            resolution = _WEIGHT_ROUND_OFF * size
            self._section("update")[self._names.of_parameter(parameter)] = Reading(change.norm, change.dot, resolution)
        self.step += 1
        self._ran, self._before, self._live = {}, {}, set()

    def _phase(self, in_training: Phase) -> Phase:
        return in_training if torch.is_grad_enabled() else "evaluation"

    def _section(self, phase: Phase) -> dict[str, Reading]:
        return self.readings.setdefault((self.step, phase), {})

    def _add(self, phase: Phase, name: str, tensors: Sequence[Tensor]) -> None:
        """A first call has an entry of its own. Later ones share one, which stands where the last of them ran."""
        section, calls = self._section(phase), self._calls[self.step, phase, name]
        self._calls[self.step, phase, name] += 1
        reading = read(tensors, calls)
        if calls:
            name += " (later calls)"
            earlier = section.pop(name, Reading(0.0, 0.0))
            reading = Reading(math.hypot(earlier.norm, reading.norm), earlier.dot + reading.dot)
        section[name] = reading


def _built_outside(name: str) -> Unreplayable:
    return Unreplayable(
        f"It trains {name}, which was made before the replay, in lower precision. "
        "Build the model and its optimizer inside the function that run.replay is given."
    )
