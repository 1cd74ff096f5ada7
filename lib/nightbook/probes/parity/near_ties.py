"""Making a reference decide as the fast path did, wherever it was all but a tie."""

from collections import defaultdict, deque
from typing import Any

import torch
from torch import Tensor

from nightbook.probes.observe.private import Args, Call, Kwargs, arguments, name_of

_NEAR = 16  # round-offs of the largest value: candidates that close may change places


class Decisions:
    """The roundings and choices of one pass. One that goes the other way, as of an expert, would swamp a comparison."""

    def __init__(self, leader: "Decisions | None", round_off: float) -> None:
        self._made: defaultdict[tuple[str, torch.Size], deque[Tensor]] = defaultdict(deque)
        self._to_follow = {key: deque(made) for key, made in leader._made.items()} if leader else None
        self._round_off = round_off

    def around(self, inner: Call) -> Call:
        """An operator handler that notes the decisions, or follows the leader's."""

        def handle(operator: Any, args: Args, kwargs: Kwargs) -> Any:
            name = name_of(operator)
            if name in ("round", "round_") and not kwargs:
                return self._rounding(args[0].clone(), inner(operator, args, kwargs))
            result = inner(operator, args, kwargs)
            if name in ("topk", "sort", "max", "min", "argmax", "argmin") and args[0].is_floating_point():
                dim = arguments(operator, args, kwargs).get("dim")
                if isinstance(dim, int) and args[0].dim():
                    self._choice(name, args[0], dim, *(result if isinstance(result, tuple) else (None, result)))
            return result

        return handle

    def _rounding(self, values: Tensor, result: Tensor) -> Tensor:
        if self._to_follow is None:
            self._made["round", values.shape].append(result.clone())
        elif waiting := self._to_follow.get(("round", values.shape)):
            near = (values - waiting[0]).abs() <= 0.501
            if near.double().mean() > 0.99:  # it is the same call
                result.copy_(torch.where(near, waiting.popleft(), result))
        return result

    def _choice(self, name: str, values: Tensor, dim: int, chosen: Tensor | None, indices: Tensor) -> None:
        if self._to_follow is None:
            self._made[name, values.shape].append(indices.clone())
        elif (waiting := self._to_follow.get((name, values.shape))) and waiting[0].shape == indices.shape:
            led = waiting.popleft()
            ours, theirs = (
                values.gather(dim, i if i.dim() == values.dim() else i.unsqueeze(dim)) for i in (indices, led)
            )
            slack = _NEAR * self._round_off * values.nan_to_num(0, 0, 0).abs().amax(dim, keepdim=True)
            # Torch promises no order among the top k unless they are sorted, so the two are compared in order.
            near = ((ours.sort(dim)[0] - theirs.sort(dim)[0]).abs() <= slack).all(dim, keepdim=True)
            if name == "sort":
                near &= ((ours - theirs).abs() <= slack).all(dim, keepdim=True)
            indices.copy_(torch.where(near, led.view(ours.shape), indices.view(ours.shape)).view(indices.shape))
            if chosen is not None:
                chosen.copy_(torch.where(near, theirs, ours).view(chosen.shape))
