"""Following a model's outputs through torch's functions, to learn what a call was for."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from nightbook.probes.observe.nested import tensors_in
from nightbook.probes.observe.private import Args, Kwargs

_SCORES = ("_loss", "cross_entropy", "cross_entropy_with_logits", "kl_div", "argmax", "max", "topk", "eq", "__eq__")
_READS = ("item", "tolist", "numpy", "__array__", "__float__", "__int__", "__bool__", "__format__", "__repr__")
_FILLS = ("__setitem__", "copy_")


@dataclass(eq=False)
class Purpose:
    used: bool = False  # its values, and not only its shape
    scored: bool = False  # by a loss function, or by looking for the best class
    feeds: bool = False  # a result that has a gradient


class Flow:
    def __init__(self) -> None:
        self._marks = WeakTensorKeyDictionary()
        self._marked = False

    def mark(self, tensor: Tensor, purpose: Purpose) -> None:
        self._marked = True
        self._marks[tensor] = self._marks.get(tensor, frozenset()) | {purpose}

    def follow(self, name: str, args: Args, kwargs: Kwargs, result: Any) -> None:
        if not self._marked:
            return
        purposes = {one for tensor in tensors_in((args, kwargs)) for one in self._marks.get(tensor, ())}
        made = tensors_in(args[0] if name in _FILLS else result) if purposes else []
        for purpose in purposes:
            purpose.scored |= name.endswith(_SCORES) and not name.endswith("softmax")
            purpose.used |= purpose.scored or name in _READS
            purpose.feeds |= any(tensor.requires_grad for tensor in made)
            for tensor in made if not purpose.feeds else ():
                self.mark(tensor, purpose)
