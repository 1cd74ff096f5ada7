"""Comparing a fast path with a float64 reference, at a tolerance measured from simulated round-off."""

import copy
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nightbook.checks.parity import differs
from nightbook.errors import UsageError, unknown
from nightbook.probes import private
from nightbook.probes.jitter import Jitter
from nightbook.probes.randomness import ServedRandomness, seeded
from nightbook.probes.taps import Keep, Taps, layers_of
from nightbook.probes.widening import float64
from nightbook.store.record import TensorError

# The relative error of rounding once.
ROUND_OFF = {"float32": 2.0**-24, "tf32": 2.0**-11, "float16": 2.0**-11, "bfloat16": 2.0**-8}
FACTOR = 4  # the tolerance, in units of the simulated error
OPAQUE_FACTOR = 16  # for a float32 path that is seen only at its ends, where less round-off can be simulated
ATTEMPTS = 4
_SYSTEMATIC = 3  # how much more a common factor on all elements counts than scattered errors of the same size


@dataclass(frozen=True)
class _Step:
    """What both sides compute."""

    loss: Callable[[Any], Tensor] | None
    update: Callable[[nn.Module], object] | None
    layers: Collection[str] | None  # None: the fast path is opaque, and only its ends can be compared


def compare(
    model: nn.Module,
    *inputs: Any,
    fast: nn.Module | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    update: Callable[[nn.Module], object] | None = None,
    precision: str = "float32",
    by_layer: bool | None = None,
) -> list[TensorError]:
    """The error and tolerance of each tensor of `fast(*inputs)`, against a float64 copy of `model`.

    fast: a module with the same weights under the same names: compiled, half, exported... By default, `model`.
    loss: from the output to a scalar. With it, the gradients are compared too.
    update: takes a model that has gradients, and makes one optimizer step. With it, the updates are compared too.
    precision: what the fast path computes in: float32, tf32, float16 or bfloat16.
    by_layer: feed each layer of the reference the fast path's input, which names the layer at fault and keeps
        tolerances tight. It is the default for all but a compiled module.

    Both modules, and the random generators, are left as they were.
    """
    if precision not in ROUND_OFF:
        raise unknown("precision", precision, ROUND_OFF)
    fast = model if fast is None else fast
    if not isinstance(model, nn.Module) or not isinstance(fast, nn.Module):
        raise UsageError("run.parity compares torch modules. Wrap a plain function in an nn.Module.")
    if by_layer is None:
        by_layer = all(private.uncompiled(module) is module for module in fast.modules())
    step = _Step(loss, update, layers_of(fast) if by_layer else None)
    errors = _attempt(private.uncompiled(model), fast, inputs, step, precision)
    # Where the paths cannot be led, round-off may flip a ReLU and move a gradient far. A fault outlasts new inputs.
    for attempt in range(1, 1 if by_layer else ATTEMPTS):
        if not any(map(differs, errors)):
            break
        nudge = Jitter(private.call, 0.01, attempt).moved
        nudged = private.map_tensors(lambda x: nudge(x.double()).to(x.dtype) if x.is_floating_point() else x, inputs)  # noqa: B023
        again = {error.name: error for error in _attempt(private.uncompiled(model), fast, nudged, step, precision)}
        errors = [again[error.name] if differs(error) else error for error in errors]
    return errors


def _attempt(model: nn.Module, fast: nn.Module, inputs: Any, step: _Step, precision: str) -> list[TensorError]:
    actual = Taps(None, _copy)
    with _restored(fast):
        _pass(fast, inputs, step, actual, private.call)
    wide = copy.deepcopy(model).double()
    wide_inputs = private.map_tensors(lambda x: x.double() if x.is_floating_point() else x, inputs)

    def reference(compute: private.Call, keep: Keep) -> dict[str, Tensor]:
        taps = Taps(actual if step.layers is not None else None, keep)
        with _restored(wide), float64():
            _pass(wide, wide_inputs, step, taps, compute)
        return taps.seen

    def gap(name: str, value: Tensor) -> Tensor:
        return torch.tensor(_rms(value - exact.get(name, value)), dtype=torch.float64)

    exact = reference(private.call, _copy)
    round_off = ROUND_OFF[precision]
    # Narrower kernels add in float32 and round once. Float32 kernels round at every addition; layer by layer there
    # is room to allow for the longest sums and for Winograd's convolutions.
    size = round_off * (0.5 if precision != "float32" else 128 if step.layers is not None else 4)
    factor = OPAQUE_FACTOR if step.layers is None and precision == "float32" else FACTOR
    # Some eager kernels add a channel's values one by one, and on flat images their errors do not cancel.
    per_term = ROUND_OFF["float32"] / 8 if step.layers is not None else 0.0
    noisy = [reference(Jitter(private.call, size, seed, inputs=True, per_term=per_term), gap) for seed in (1, 2)]
    weights = {f"update of {name}": _rms(weight) for name, weight in wide.named_parameters()}
    errors = []
    for name, truth in exact.items():
        found = actual.seen.get(name)
        if found is None and (" of model" in name or name.startswith(("gradient of", "update of"))):
            errors.append(TensorError(name=f"{name} (missing)", error=1.0, tolerance=0.0))
        elif found is not None and truth.numel():
            noise = max(float(sample[name]) for sample in noisy if name in sample)
            # One rounding of the result itself; an update is no finer than its weight.
            noise = max(noise, size * _rms(truth), round_off * weights.get(name, 0.0), _underflow(found))
            scale = _rms(truth) or noise
            error, tolerance = _error(found, truth) / scale, factor * noise / scale
            errors.append(TensorError(name=name, error=float(f"{error:.3g}"), tolerance=float(f"{tolerance:.3g}")))
    return errors


def _copy(name: str, value: Tensor) -> Tensor:
    return value.clone()


def _pass(model: nn.Module, inputs: Any, step: _Step, taps: Taps, compute: private.Call) -> None:
    parameters = {private.plain_name(name): parameter for name, parameter in model.named_parameters()}
    with ExitStack() as stack:
        stack.enter_context(seeded(0))
        stack.enter_context(torch.set_grad_enabled(step.loss is not None))
        if step.layers is not None:
            stack.enter_context(taps.on(model, step.layers))
            stack.enter_context(private.Operators(ServedRandomness(taps.rounding(compute), strict=False)))
        elif compute is not private.call:
            stack.enter_context(private.Operators(compute))
        output = taps.through("output of model", model(*private.map_tensors(Tensor.clone, inputs)))
        if step.loss is None:
            return
        taps.through("loss", step.loss(output)).backward()
        for name, parameter in reversed(parameters.items()):
            if parameter.grad is not None:
                parameter.grad = taps.note(f"gradient of {name}", parameter.grad.to_dense())
        if step.update is not None:
            before = {name: parameter.detach().clone() for name, parameter in parameters.items()}
            step.update(model)
            for name, parameter in parameters.items():
                taps.note(f"update of {name}", parameter.detach() - before[name])


@contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    """Start with no gradients, and put the weights, buffers and gradients back afterwards."""
    state = [(tensor, tensor.detach().clone()) for tensor in (*model.parameters(), *model.buffers())]
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    model.zero_grad(set_to_none=True)
    try:
        yield
    finally:
        with torch.no_grad():
            for tensor, value in state:
                tensor.copy_(value)
        for parameter, gradient in gradients:
            parameter.grad = gradient


def _rms(values: Tensor) -> float:
    return float(values.detach().nan_to_num(math.nan, 0.0, 0.0).norm()) / math.sqrt(max(values.numel(), 1))


def _underflow(values: Tensor) -> float:
    """The spacing of the smallest numbers of this dtype."""
    info = torch.finfo(values.dtype)
    return info.tiny * info.eps


def _error(found: Tensor, truth: Tensor) -> float:
    """The root mean square error, or the weighted part of it that is a common factor."""
    if found.shape != truth.shape:
        return math.inf
    gap = torch.where(found == truth, 0.0, found.to(truth) - truth)  # infinite masks may be equal
    error = float(gap.norm()) / math.sqrt(gap.numel())
    finite = truth.nan_to_num(math.nan, 0.0, 0.0)
    if gap.numel() < 256 or not finite.any():
        return error
    return max(error, _SYSTEMATIC * abs(float((gap * finite).mean())) / _rms(truth))
