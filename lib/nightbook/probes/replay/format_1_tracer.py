"""Taking a trace as a `replay.json` of format 1 holds it. It must go on giving the same readings.

It folds a module's outputs into one, sees no keyword input, switches loss scaling off, and has one random stream.
It has hooks of its own, which see less than the observer does.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from nightbook.probes.float64 import conditions
from nightbook.probes.float64.widening import NARROW, float64
from nightbook.probes.observe import private, scaler
from nightbook.probes.observe.names import Names
from nightbook.probes.observe.observer import Observer
from nightbook.probes.observe.private import Args, Kwargs, pytree_tensors, uncompiled, unobserved
from nightbook.probes.observe.probe import Probe
from nightbook.probes.replay.readings import LATER, Book, Reading, read, read_update
from nightbook.probes.replay.tracer import built_outside

if TYPE_CHECKING:
    from nightbook.store.trace import Phase


class Format1Tracer(Probe):
    """A step is one call of an optimizer's `step`, with all that came since the one before."""

    FLOAT64 = True

    def __init__(self, observer: Observer, jitter_seed: int | None = None) -> None:
        super().__init__(observer)
        self._jitter_seed, self._book = jitter_seed, Book()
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
            hooks.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*global hooks on modules")
            self._randomness = hooks.enter_context(conditions.portable(self._jitter_seed, aside=False))
            hooks.enter_context(float64())
            hooks.enter_context(scaler.disabled())
            hooks.enter_context(private.around_backward(self._backward))
            hooks.enter_context(register_module_forward_pre_hook(self._enter))
            hooks.enter_context(register_module_forward_hook(self._leave, always_call=True))
            hooks.enter_context(register_optimizer_step_pre_hook(self._before_step))
            hooks.enter_context(register_optimizer_step_post_hook(self._after_step))
            hooks.enter_context(self._observer.attached())
            yield

    def report(self) -> dict[str, Any]:
        return {"method": 1, "draws": self._randomness.draws, "sections": self._book.sections()}

    def logged(self, values: Mapping[str, Any]) -> None:
        """Tensors given to `run.log`. Plain numbers may be times, which never repeat."""
        for name, value in values.items():
            if isinstance(value, Tensor):
                self._add("logged", name, [value])

    def _backward(self, run: Callable[..., Any], loss: Any, /, *args: Any, **kwargs: Any) -> Any:
        if private.in_backward() or not kwargs.get("accumulate_grad"):
            return run(loss, *args, **kwargs)
        self._add("loss", "loss", pytree_tensors(loss))
        result = run(loss, *args, **kwargs)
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
        layers = ((private.plain_name(path), layer) for path, layer in module.named_modules())
        for parameter in self._names.adopt(module, layers):
            if parameter.dtype in NARROW and parameter.requires_grad:
                raise built_outside(self._names.parameters[parameter])
            self._section("initialisation")[self._names.parameters[parameter]] = read([parameter])
        self._live.update(module.parameters())
        if inputs := pytree_tensors(args):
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
        if (outermost or not isinstance(module, nn.Sequential | nn.Identity)) and (tensors := pytree_tensors(output)):
            self._add(self._phase("forward"), self._names.modules[module], tensors)

    def _before_step(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        self._stepping += 1
        if self._stepping > 1:  # a wrapper, or a subclass, calls another `step`
            return None
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        private.unfuse(optimizer)
        for parameter in parameters:
            if parameter.dtype in NARROW:
                raise built_outside(self._names.of_parameter(parameter))
        with unobserved():
            self._before = {parameter: parameter.clone() for parameter in parameters}

        def read_gradients() -> None:
            # In the models' order, so that regrouping the parameters changes nothing.
            ordered = dict.fromkeys([*(p for p in self._names.parameters if p in self._before), *parameters])
            self._add("clipping", "gradient given to the optimizer", [p.grad for p in ordered if p.grad is not None])

        return private.once_gradients_exist(read_gradients, args, kwargs)

    def _after_step(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
        self._stepping -= 1
        if self._stepping:
            return
        for module in self._ran:
            if buffers := list(module.buffers(recurse=False)):
                self._section("buffer")[self._names.modules[module]] = read(buffers)
        for parameter, before in self._before.items():
            self._section("update")[self._names.of_parameter(parameter)] = read_update(parameter, before)
        self.step += 1
        self._ran, self._before, self._live = {}, {}, set()

    def _phase(self, in_training: Phase) -> Phase:
        return in_training if torch.is_grad_enabled() else "evaluation"

    def _section(self, phase: Phase) -> dict[str, Reading]:
        return self._book.page(self.step, phase).entries

    def _add(self, phase: Phase, name: str, tensors: Sequence[Tensor]) -> None:
        """A first call has an entry of its own. Later ones share one, which stands where the last of them ran."""
        section, calls = self._section(phase), self._calls[self.step, phase, name]
        self._calls[self.step, phase, name] += 1
        reading = read(tensors, calls)
        if calls:
            name += LATER
            reading = section.pop(name, Reading()) + reading
        section[name] = reading
