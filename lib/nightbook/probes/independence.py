"""Whether a part of an output depends on a part of an input."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from nightbook.checks.wording import percent
from nightbook.errors import UsageError
from nightbook.probes.float64 import conditions
from nightbook.probes.float64.randomness import seeded
from nightbook.probes.float64.widening import float64
from nightbook.probes.observe import private
from nightbook.probes.observe.dropout import without_dropout
from nightbook.probes.observe.nested import named_tensors
from nightbook.probes.observe.private import Args, Kwargs
from nightbook.probes.parity import passes
from nightbook.probes.parity.passes import Step
from nightbook.store.record import FindingOutcome

_ROUND_OFF = 1e-9  # of the output's largest value
_TRIALS = 3


def examine(
    model: Callable[..., Any],
    inputs: Args,
    keywords: Kwargs,
    changed: Any,
    kept: Any,
    of: int | str | None,
    output: int | str | None,
) -> tuple[FindingOutcome, str]:
    """In float64, with dropout off. See `Run.independent`."""
    given: dict[int | str, Any] = dict([*enumerate(inputs), *keywords.items()])
    of = next((key for key, value in given.items() if isinstance(value, Tensor)), 0) if of is None else of
    if not isinstance(source := given.get(of), Tensor):
        raise UsageError(f"run.independent changes the input {of!r}, which is no tensor. Name another with of=.")
    model = passes.detached_copy(private.uncompiled(model)).double() if isinstance(model, nn.Module) else model

    def result(tensor: Tensor) -> Tensor:
        values = given | {of: tensor}
        call = Step(tuple(values[at] for at in range(len(inputs))), {key: values[key] for key in keywords})
        restored = passes.buffers_restored(model) if isinstance(model, nn.Module) else nullcontext()
        with (
            seeded(0),
            conditions.portable(None, aside=False, first=without_dropout),
            float64(),
            restored,
            torch.no_grad(),
        ):
            return _chosen(call.with_floats(Tensor.double).forward(model), output).double()  # type: ignore[arg-type]

    plain, moving = result(source), _mask(source, changed, "changed", "input")
    watched = _mask(plain, kept, "kept", "output")
    size = float(plain[plain.isfinite()].abs().max()) if plain[watched].isfinite().any() else 0.0

    def gaps(where: Tensor, trial: int) -> Tensor:
        other = result(torch.where(where, _other_values(source, trial), source))
        alike = (other == plain) | (other.isnan() & plain.isnan())
        return (other - plain).abs().nan_to_num(torch.inf).masked_fill(alike | ~watched, 0)

    if gaps(moving & False, 0).max() > _ROUND_OFF * size:
        return (
            "skipped",
            "two calls on the same inputs differ. Give it a model that keeps no state and seeds its own generators.",
        )
    for trial in range(_TRIALS):
        if (gap := gaps(moving, trial)).max() > _ROUND_OFF * size:
            place = [int(index) for index in torch.unravel_index(gap.argmax(), gap.shape)]
            count, share = int((gap > _ROUND_OFF * size).sum()), percent(float(gap.max()) / size) if size else "all"
            return "fail", (
                f"{count:,} of the {int(watched.sum()):,} kept outputs depend on the changed inputs. "
                f"The one at {place} moves most, by {share} of the largest output."
            )
    if gaps(moving | True, 0).max() <= _ROUND_OFF * size:
        return (
            "skipped",
            "the kept outputs depend on none of that input, so this shows nothing. Are weights still zero?",
        )
    return (
        "pass",
        f"{int(watched.sum()):,} outputs do not depend on the {int(moving.sum()):,} changed inputs, in float64.",
    )


def _chosen(result: Any, key: int | str | None) -> Tensor:
    part = result if key is None else result[key]
    if (found := next((tensor for _, tensor in named_tensors(part) if tensor.ndim), None)) is None:
        raise UsageError(
            "run.independent needs a model that returns a tensor with dimensions. Choose one with output=."
        )
    return found


def _mask(tensor: Tensor, index: Any, option: str, what: str) -> Tensor:
    mask = torch.zeros_like(tensor, dtype=torch.bool)
    try:
        mask[index] = True
    except (IndexError, TypeError, RuntimeError) as error:
        raise UsageError(f"{option}= does not fit the {what}, of shape {[*tensor.shape]}: {error}") from error
    if not mask.any():
        raise UsageError(f"{option}= selects nothing of the {what}, of shape {[*tensor.shape]}.")
    return mask


def _other_values(source: Tensor, trial: int) -> Tensor:
    """Each differs from the one in `source`. Whole numbers stay within its range, so that they are valid tokens."""
    generator = torch.Generator().manual_seed(trial)
    if source.is_floating_point() or source.is_complex():
        finite = source.nan_to_num(0, 0, 0)
        noise = torch.randn(source.shape, generator=generator).to(source.device) * (float(finite.abs().max()) or 1.0)
        return (finite + (noise.abs() if finite.is_floating_point() and finite.min() >= 0 else noise)).to(source.dtype)
    low = min(int(source.min()), 0)
    span = max(int(source.max()) - low + 1, 2)
    shift = torch.randint(1, span, source.shape, generator=generator).to(source.device)
    return ((source.long() - low + shift) % span + low).to(source.dtype)
