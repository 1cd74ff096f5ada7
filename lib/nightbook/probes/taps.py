"""Reading a model's tensors layer by layer, and making a reference follow them."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from nightbook.probes.private import Args, Call, Kwargs, map_tensors, name_of, unobserved

Keep = Callable[[str, Tensor], Tensor]  # what to remember of a named tensor


class Taps:
    """The named tensors of one pass, in the order in which they were computed.

    With a `leader`, each tensor is noted and then replaced by the leader's. Every layer then starts from the same
    values as the leader's did, so round-off neither builds up nor flips a ReLU, and an error stays in its layer.
    """

    def __init__(self, leader: "Taps | None", keep: Keep) -> None:
        self.seen: dict[str, Tensor] = {}
        self._leader, self._keep = leader, keep
        self._calls: Counter[str] = Counter()
        self._rounded: defaultdict[torch.Size, deque[Tensor]] = defaultdict(deque)
        self._to_follow = {shape: deque(results) for shape, results in leader._rounded.items()} if leader else {}

    def note(self, name: str, value: Tensor) -> Tensor:
        """Keep `value`, and return a copy of the one to go on with."""
        with unobserved():
            self.seen[name] = self._keep(name, value.detach())
            led = self._leader.seen.get(name) if self._leader else None
            return value.clone() if led is None or led.shape != value.shape else torch.empty_like(value).copy_(led)

    def rounding(self, inner: Call) -> Call:
        """An operator handler that rounds as the leader did, wherever the value is all but a tie."""

        def handle(operator: Any, args: Args, kwargs: Kwargs) -> Any:
            if name_of(operator) not in ("round", "round_") or kwargs:
                return inner(operator, args, kwargs)
            values = args[0].clone()
            result = inner(operator, args, kwargs)
            if self._leader is None:
                self._rounded[values.shape].append(result.clone())
            elif waiting := self._to_follow.get(values.shape):
                near = (values - waiting[0]).abs() <= 0.501
                if near.double().mean() > 0.99:  # it is the same call
                    result.copy_(torch.where(near, waiting.popleft(), result))
            return result

        return handle

    @contextmanager
    def on(self, model: nn.Module, layers: Collection[str]) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                if name in layers:
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._tap, f"input of {name}")))
                    hooks.enter_context(module.register_forward_hook(partial(self._tap, f"output of {name}")))
            yield

    def through(self, name: str, value: Any) -> Any:
        """`value`, with each float tensor in it noted now and its gradient noted later."""
        self._calls[name] += 1
        name += f", call {self._calls[name]}" if self._calls[name] > 1 else ""
        positions = count()

        def tapped(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor
            position = next(positions)
            return _Tap.apply(tensor, self, f"{name} [{position}]" if position else name)

        return map_tensors(tapped, value)

    def _tap(self, name: str, module: nn.Module, *values: Any) -> Any:
        return self.through(name, values[-1])


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, taps: Taps, name: str) -> Tensor:
        ctx.taps, ctx.label = taps, name
        return taps.note(name, value)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.taps.note(f"gradient at the {ctx.label}", gradients[0]), None, None


def layers_of(model: nn.Module) -> set[str]:
    """The modules that compute: those with no children, or with parameters of their own."""
    return {
        name
        for name, module in model.named_modules()
        if name
        and not isinstance(module, nn.Identity)
        and (next(module.children(), None) is None or next(module.parameters(recurse=False), None) is not None)
    }
