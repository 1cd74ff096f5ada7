"""A loss function is given what it is made for: logits or their logarithms, and targets of its own shape."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nightbook.probes.audit.context import Scene
from nightbook.probes.audit.rule import Rule
from nightbook.probes.observe import private, settings_as_text, source_lines
from nightbook.probes.observe.private import Args, Kwargs

_LOOKS = 2  # at the calls from one place
_ELEMENTWISE = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "kl_div"}
_ARITHMETIC = {"sub", "mul", "add", "__sub__", "__rsub__", "__mul__", "__rmul__", "__add__", "__radd__"}
_RESHAPES = (
    "View",
    "UnsafeView",
    "Squeeze",
    "Unsqueeze",
    "Transpose",
    "Permute",
    "Clone",
    "ToCopy",
    "Select",
    "Slice",
    "Index",
)
_RESHAPE = "Give both the same shape, with squeeze(1) or view_as()."


class Losses(Rule):
    NAME = "loss"

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._looks: Counter[int] = Counter()
        self._seen: dict[str, None] = {}

    def loss_called(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
        self._looks[site := source_lines.site()] += 1
        given, name = settings_as_text.by_name(function, args, kwargs), function.__name__
        output, target = given.get("input", given.get("log_probs")), given.get("target")
        if self._looks[site] > _LOOKS or not isinstance(output, Tensor) or private.is_sharded(output):
            return
        self._seen[name] = None
        made_by = _maker(output)
        with private.unobserved():
            if output.numel() and (wrong := _values(name, output, made_by, given)):
                self.flag(name, *wrong)
        if name in _ELEMENTWISE and isinstance(target, Tensor) and _is_spread(output, target):
            problem = f"is given outputs of shape {[*output.shape]} and targets of shape {[*target.shape]}"
            self.flag(name, f"{problem}, so it holds each output against every target", _RESHAPE)

    def function_returned(self, name: str, args: Args, kwargs: Kwargs, result: Any) -> None:
        """The same mistake in a loss that is written by hand."""
        if name not in _ARITHMETIC or self.scene.observer.in_model or not isinstance(result, Tensor):
            return
        if result.ndim != 2 or not result.requires_grad or not all(isinstance(one, Tensor) for one in args[:2]):
            return
        row, column = sorted(args[:2], key=Tensor.dim) if len(args) > 1 else (result, result)
        if (
            (
                row.ndim == 1
                and len(row) > 1
                and column.shape == (len(row), 1)
                and row.requires_grad != column.requires_grad
            )
            and not type(column.grad_fn).__name__.startswith("Unsqueeze")
            and (column.requires_grad or "sub" in name or not private.is_view(column))
        ):
            problem = f"joins shapes {[*column.shape]} and {[*row.shape]}, so each output meets every sample's value"
            self.flag("the loss", problem, _RESHAPE)

    def held(self) -> str:
        return f"The inputs of {' and '.join(self._seen)} were of the right kind and shape." if self._seen else ""


def _maker(tensor: Tensor) -> str:
    """The last operator that changed its values."""
    node = tensor.grad_fn
    while node and type(node).__name__.startswith(_RESHAPES) and node.next_functions:
        node = node.next_functions[0][0]
    return type(node).__name__


def _values(name: str, output: Tensor, made_by: str, given: Kwargs) -> tuple[str, str] | None:
    classes = 1 if output.ndim > 1 and name in ("cross_entropy", "nll_loss") else -1
    values = output.detach()
    if name in ("cross_entropy", "binary_cross_entropy_with_logits"):
        squashed = made_by.startswith(("Softmax", "Sigmoid")) or (
            name == "cross_entropy" and _sums_to_one(values, classes)
        )
        if squashed:
            return (
                "is given probabilities, and squashes them once more",
                "Give it the logits, with no softmax or sigmoid.",
            )
        if name == "cross_entropy" and values.ndim and values.shape[classes] == 1:
            return "is given one class, so it is always zero", "Use binary_cross_entropy_with_logits."
    if name in ("nll_loss", "kl_div", "ctc_loss") and values.max() > 1e-2:
        kind = "probabilities" if values.min() >= 0 and values.max() <= 1 else "raw scores"
        return f"is given {kind}, where it needs log-probabilities", "Give it the result of log_softmax."
    if (
        (
            name in ("cross_entropy", "nll_loss", "ctc_loss")
            and values.ndim > 1
            and not _sums_to_one(values.exp(), classes)
        )
        and len(values) > 1
        and _sums_to_one(values.exp(), 0)
    ):
        return (
            "is given scores that were normalised over the batch",
            "Give log_softmax the dimension of the classes.",
        )
    target = given.get("target")
    if name == "kl_div" and isinstance(target, Tensor) and not given.get("log_target") and target.min() < 0:
        return "is given targets below zero, where it needs probabilities", "Give it a softmax, or log_target=True."
    return None


def _sums_to_one(values: Tensor, dim: int) -> bool:
    close = max(1e-4, 2 * torch.finfo(values.dtype).eps)
    return bool(
        values.ndim and values.shape[dim] > 1 and values.min() >= 0 and (values.sum(dim) - 1).abs().max() < close
    )


def _is_spread(output: Tensor, target: Tensor) -> bool:
    """Whether broadcasting repeats the outputs, and lines up other axes than the first of each."""
    pairs = zip(reversed(output.shape), reversed(target.shape), strict=False)
    if any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        return False
    size = torch.broadcast_shapes(output.shape, target.shape).numel()
    square = target.shape == (len(output),) * 2 if output.ndim else False
    return size > output.numel() > 1 and (square or (output.ndim != target.ndim and size > target.numel()))
