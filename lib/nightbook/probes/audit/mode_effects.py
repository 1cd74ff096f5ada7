"""The work that a model's mode switches on and off: dropout, and running statistics."""

from typing import NamedTuple

from torch import nn

from nightbook.probes.observe.private import Args, Kwargs

DROPOUT, STATISTICS = "dropout", "running statistics"
_MASKS = ("bernoulli", "bernoulli_", "rand", "rand_like")


class Switch(NamedTuple):
    what: str
    on: bool


def of_layer(layer: nn.Module) -> Switch | None:
    """For the layers that hide their dropout in one large function."""
    hidden = isinstance(layer, nn.MultiheadAttention) or (isinstance(layer, nn.RNNBase) and layer.num_layers > 1)
    return Switch(DROPOUT, layer.training) if hidden and layer.dropout else None


def of_function(layer: nn.Module, name: str, args: Args, kwargs: Kwargs) -> Switch | None:
    def given(place: int, *names: str) -> object:
        return args[place] if place < len(args) else next((kwargs[one] for one in names if one in kwargs), None)

    if "dropout" in name and given(1, "p"):
        return Switch(DROPOUT, bool(given(2, "training", "train")))
    if name in _MASKS and "drop" in type(layer).__name__.lower():  # as DropPath, which draws its own
        return Switch(DROPOUT, True)
    if name == "scaled_dot_product_attention" and given(4, "dropout_p"):
        return Switch(DROPOUT, True)
    if name == "batch_norm" and len(args) == 3 and args[1] is not None and kwargs.get("momentum"):
        return Switch(STATISTICS, bool(kwargs.get("training")))
    return None
