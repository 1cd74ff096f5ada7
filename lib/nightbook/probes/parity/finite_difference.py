"""Whether a path's gradient is the slope of its own loss. This needs no reference with the same random numbers."""

import torch
from torch import Tensor, nn

from nightbook.probes.float64.randomness import seeded
from nightbook.probes.float64.widening import float64
from nightbook.probes.parity.passes import Step, restored
from nightbook.store.record import TensorError

NAME = "gradient, against the slope of the loss with the same dropout"
_CHANGE = 1e-3  # of the loss, on either side
_ROUND_OFF = 2.0**-20  # of a float32 loss


def check(fast: nn.Module, wide: nn.Module, step: Step) -> TensorError:
    """It shows a backward pass that draws other masks than the forward pass did.

    The float64 model says how far kinks and curvature make the two differ where nothing is wrong.
    """
    with float64():
        usual = max(_gap(wide, step.with_floats(Tensor.double), seed) for seed in range(3))
    error = min(_gap(fast, step, seed) for seed in range(2))
    return TensorError(name=NAME, error=error, tolerance=4 * (usual + _ROUND_OFF / _CHANGE))


def _gap(model: nn.Module, step: Step, seed: int) -> float:
    """Between the gradient and a central difference along it. Every tensor has an equal part in that direction."""

    def loss() -> Tensor:
        assert step.loss is not None
        with seeded(seed), torch.enable_grad():  # without it, a compiled model would be another graph
            return step.loss(step.forward(model))

    with restored(model):
        (level := loss()).backward()
        squares = {p: float(p.grad.square().sum()) for p in model.parameters() if p.grad is not None}
        largest = max(squares.values(), default=0.0)
        # One whose gradient is mere round-off has no direction.
        moves = {p: p.grad / square for p, square in squares.items() if p.grad is not None and square > 1e-6 * largest}
    if not (moves and (change := _CHANGE * abs(float(level.detach())))):
        return 0.0
    ends = []
    for sign in (1, -1):
        with restored(model):
            with torch.no_grad():
                for parameter, move in moves.items():
                    parameter.add_(move, alpha=sign * change / len(moves))
            ends.append(float(loss().detach()))
    return abs((ends[0] - ends[1]) / (2 * change) - 1)
