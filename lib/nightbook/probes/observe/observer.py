"""Watching a training that we did not write: its models, loss functions, backward passes and steps."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from nightbook.probes.observe import fingerprints, private
from nightbook.probes.observe.private import Args, Kwargs, around, unobserved, whole

_LOSSES = ("_loss", "cross_entropy", "cross_entropy_with_logits", "kl_div")


class Listener:
    """What an observer tells of. A model is the outermost module with parameters that is running."""

    def failed(self, error: Exception) -> None:
        """Its own code has raised."""
        raise error

    def step_begins(self) -> None:
        """Training goes on, after a step or for the first time."""

    def model_called(self, model: nn.Module, args: Args, kwargs: Kwargs) -> None: ...

    def layer_called(self, layer: nn.Module, args: Args, kwargs: Kwargs) -> None:
        """Also for the model itself."""

    def layer_returned(self, layer: nn.Module, output: Any) -> None: ...

    def model_returned(self, model: nn.Module, output: Any) -> None: ...

    def loss_called(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
        """One of torch's loss functions."""

    def cloned(self, source: Tensor, copy: Tensor) -> None:
        """Outside any model and any optimizer's step."""

    def backward_begins(self, losses: Sequence[Tensor], scale: float) -> None:
        """`scale` is what a loss scaler multiplied them by."""

    def backward_ended(self, scale: float) -> None: ...

    def gradients_given(self, optimizer: Optimizer, parameters: Sequence[Tensor]) -> None: ...

    def stepped(self, before: dict[Tensor, Tensor]) -> None:
        """`before` has, for each parameter that the step could move, what the observer kept of its earlier value."""

    def step_counted(self) -> None:
        """Every listener has heard of it."""

    def optimizer_made(self, optimizer: Optimizer) -> None:
        """Or given more parameters."""

    def layer_recomputed(self, layer: nn.Module, output: Any) -> None:
        """In a backward pass, for a checkpoint."""

    def function_returned(self, name: str, args: Args, kwargs: Kwargs, result: Any) -> None:
        """Any of torch's, also in a backward pass. Only a `light` observer tells of it."""


class Observer(TorchFunctionMode):
    """A step is one call of an optimizer's `step`. With no optimizer, it is a change of weights after a backward pass.

    It keeps the whole value that each weight had before a step, or if it is `light` only a checksum.
    """

    def __init__(self, *, light: bool = False) -> None:
        super().__init__()
        self._light = light
        self._telling = False
        self.listeners: list[Listener] = []
        self._known: list[Listener] = []
        self._hearing: dict[str, list[tuple[Listener, Callable[..., None]]]] = {}
        self.steps = 0
        self._modules: list[weakref.ref[nn.Module]] = []
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._by_hand = True
        self._thread = threading.get_ident()
        self._in_model = self._in_backward = self._begun = self._given = False
        self._stepping = 0
        self._scale = 1.0
        self._before: dict[Tensor, Tensor] = {}

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for hook in (
                around(nn.Module, "__init__", self._made),
                around(nn.Module, "__setstate__", self._made),
                around(Optimizer, "add_param_group", self._optimizer_made),
                around(torch.amp.GradScaler, "scale", self._scaled),
                private.around_module_calls(self._call),
                private.around_backward(self._backward),
                register_optimizer_step_pre_hook(self._before_step),
                register_optimizer_step_post_hook(self._after_step),
                self,
            ):
                hooks.enter_context(hook)
            yield

    def modules(self) -> list[nn.Module]:
        """Those that were made, copied or loaded while it watched, and still exist."""
        found = (reference() for reference in self._modules)
        return list(dict.fromkeys(module for module in found if module is not None and "_modules" in vars(module)))

    @property
    def in_model(self) -> bool:
        return self._in_model

    @property
    def in_backward(self) -> bool:
        return self._in_backward

    @contextmanager
    def telling_only(self, *listeners: Listener) -> Iterator[None]:
        """For a listener's own calls of a model, which are no part of the training."""
        aside: Kwargs = {"_in_model": False, "_telling": False, "_begun": True, "_before": {}}
        with mock.patch.multiple(self, listeners=list(listeners), **aside), self if listeners else nullcontext():
            yield

    def has_moved(self, parameter: Tensor, before: Tensor) -> bool:
        with unobserved():
            return not torch.equal(self._kept(parameter) if self._light else parameter, before)

    def look_for_step_by_hand(self) -> None:
        if self._by_hand and any(self.has_moved(*pair) for pair in self._before.items()):
            self._end_step()

    def _kept(self, parameter: Tensor) -> Tensor:
        value = parameter if self._light else whole(parameter)
        with unobserved():
            return torch.tensor(fingerprints.checksum(value), device="cpu") if self._light else value.clone()

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self._is_blind():
            return func(*args, **kwargs)
        if name.endswith(_LOSSES) and not self._in_backward:
            self.look_for_step_by_hand()
            self._tell("loss_called", func, args, kwargs)
        result = func(*args, **kwargs)
        if name == "clone" and args and not (self._in_model or self._stepping):
            self._tell("cloned", args[0], result)
        if self._light and not (self._telling or (self._stepping and self._given)):
            self._tell("function_returned", name, args, kwargs, result)
        return result

    def _is_blind(self) -> bool:
        return self._light and private.in_transform()

    def _tell(self, event: str, *details: Any) -> None:
        outer, self._telling = self._telling, True
        try:
            for listener, hear in self._hearers(event):
                try:
                    hear(*details)
                except Exception as error:
                    listener.failed(error)
        finally:
            self._telling = outer

    def _hearers(self, event: str) -> list[tuple[Listener, Callable[..., None]]]:
        """Those that do anything about it. With many tiny operators, calling the others would double a step's time."""
        if self._known != self.listeners:
            self._known, self._hearing = list(self.listeners), {}
        if event not in self._hearing:
            own = (one for one in self.listeners if getattr(type(one), event) is not getattr(Listener, event))
            self._hearing[event] = [(listener, getattr(listener, event)) for listener in own]
        return self._hearing[event]

    def _made(self, make: Callable[..., None], module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        make(module, *args, **kwargs)
        self._modules.append(weakref.ref(module))

    def _optimizer_made(self, add: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        add(optimizer, *args, **kwargs)
        self.look_for_step_by_hand()
        self.optimizers.add(optimizer)
        self._by_hand = False
        self._tell("optimizer_made", optimizer)

    def _scaled(self, scale: Callable[..., Any], scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        self._scale = scaler.get_scale()
        return scaled

    def _call(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        outermost = not self._in_model
        if self._is_blind():
            return call(module, *args, **kwargs)
        if self._in_backward:
            output = call(module, *args, **kwargs)
            self._tell("layer_recomputed", module, output)
            return output
        hidden = threading.get_ident() != self._thread or private.inside(module) is not module
        if hidden or (outermost and next(module.parameters(), None) is None):
            return call(module, *args, **kwargs)  # a loss or a transform by itself is seen through what it feeds
        if outermost:
            self.look_for_step_by_hand()
            if module.training and not private.is_evaluating():
                self._begin_step()
            self._tell("model_called", module, args, kwargs)
        self._in_model, output = True, None
        self._tell("layer_called", module, args, kwargs)
        try:
            output = call(module, *args, **kwargs)
            return output
        finally:
            self._in_model = not outermost
            self._tell("layer_returned", module, output)
            if outermost:
                self._tell("model_returned", module, output)

    def _backward(self, run: Callable[..., Any], losses: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward or self._is_blind():
            return run(losses, *args, **kwargs)
        tensors, accumulates = private.tensors_in(losses), kwargs.get("accumulate_grad")  # else it is autograd.grad
        self.look_for_step_by_hand()
        scale = self._scale
        if accumulates:
            self._scale = 1.0
            self._begin_step()
            self._tell("backward_begins", tensors, scale)
        if self._by_hand:
            reached = leaves(tensor.grad_fn for tensor in tensors)
            self._before |= {leaf: self._kept(leaf) for leaf in reached if leaf not in self._before}
        self._in_backward = True
        try:
            with self if self._light else nullcontext():
                result = run(losses, *args, **kwargs)
        finally:
            self._in_backward = False
        if accumulates:
            self._tell("backward_ended", scale)
        return result

    def _begin_step(self) -> None:
        if not self._begun:
            self._begun = True
            self._tell("step_begins")

    def _before_step(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        self._stepping += 1
        if self._stepping > 1:  # a wrapper, or a subclass, calls another `step`
            return None
        self._by_hand = False
        self.optimizers.add(optimizer)  # it may have been made before
        self._begin_step()
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._before = {parameter: self._kept(parameter) for parameter in parameters}
        self._given = False

        def give() -> None:
            self._given = True
            self._tell("gradients_given", optimizer, parameters)

        return private.once_gradients_exist(give, args, kwargs)

    def _after_step(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
        self._stepping -= 1
        if not self._stepping:
            self._end_step()

    def _end_step(self) -> None:
        before, self._before = self._before, {}
        self._tell("stepped", before)
        self.steps += 1
        self._begun = False
        self._tell("step_counted")


def leaves(starts: Iterable[Any]) -> list[Tensor]:
    """The tensors that a backward pass gives gradients to, from these nodes of autograd's graph."""
    nodes = [node for node in starts if node]
    seen = set(nodes)
    for node in nodes:
        new = dict.fromkeys(source for source, _ in node.next_functions if source and source not in seen)
        seen.update(new)
        nodes += new
    return [node.variable for node in nodes if hasattr(node, "variable")]


def place_among_ranks() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    return (torch.distributed.get_rank(), torch.distributed.get_world_size()) if joined else (0, 1)
