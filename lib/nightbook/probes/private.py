"""All of torch's private API that the probes use. The tests run it on the oldest and the newest supported torch."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import keystr, tree_leaves, tree_map_only, tree_map_with_path
from torch.utils.data import DataLoader

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# Runs an ATen operator: (operator, args, kwargs) -> result.
Call = Callable[[Any, Args, Kwargs], Any]


class Operators(TorchDispatchMode):
    """While it is entered, every ATen operator, backward ones too, goes through `handle`."""

    def __init__(self, handle: Call) -> None:
        super().__init__()
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing compiles under the probes, and the guard against it doubles their cost

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if torch.is_inference_mode_enabled():  # composite operators arrive whole only there
            with self:
                result = func.decompose(*args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        return self._handle(func, args, kwargs or {})


def call(operator: Any, args: Args, kwargs: Kwargs) -> Any:
    return operator(*args, **kwargs)


def name_of(operator: Any) -> str:
    """`normal_` for `aten.normal_.default`."""
    return str(operator.overloadpacket.__name__)


def arguments(operator: Any, args: Args, kwargs: Kwargs) -> Kwargs:
    """An operator's arguments by name, with the defaults filled in."""
    declared = operator._schema.arguments
    named = {argument.name: argument.default_value for argument in declared if argument.has_default_value()}
    return named | {argument.name: value for argument, value in zip(declared, args, strict=False)} | kwargs


def draws(operator: Any, args: Args, kwargs: Kwargs) -> bool:
    """Whether this call takes random numbers. Attention and RNNs are tagged so, and do only with dropout."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    named = arguments(operator, args, kwargs)
    return not any(named.get(name, True) in (0, False) for name in ("dropout_p", "dropout", "train", "training"))


def is_mutating(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in nested tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return tree_map_only(torch.Tensor, function, value)


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside a `torch.compile` wrapper, or the module itself."""
    return module._modules.get("_orig_mod") or module


def is_compiled(module: torch.nn.Module) -> bool:
    """By `torch.compile(module)` or by `module.compile()`, or as TorchScript, which takes no hooks."""
    in_place = module._compiled_call_impl is not None
    return in_place or uncompiled(module) is not module or isinstance(module, torch.jit.ScriptModule)


def plain_name(name: str) -> str:
    """A module's or parameter's name as it would be without `torch.compile`."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def map_with_paths(function: Callable[[str, Any], Any], value: Any) -> Any:
    """`function` is given each leaf of nested tuples, lists and dicts, after its place, such as `['logits'][0]`."""
    return tree_map_with_path(lambda path, leaf: function(keystr(path), leaf), value)


@contextmanager
def around_attention(handle: Callable[[Callable[..., Any], Kwargs], Any]) -> Iterator[None]:
    """Every scaled_dot_product_attention, from Python or C++, is `handle(the real one, its arguments by name)`."""
    operator = torch.ops.aten.scaled_dot_product_attention.default

    def real(**named: Any) -> Any:
        positional = [named.pop(a.name) for a in operator._schema.arguments if not a.kwarg_only]
        return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *positional, **named)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for key in ("AutogradCPU", "AutogradCUDA"):
            library.impl(operator, lambda *args, **kwargs: handle(real, arguments(operator, args, kwargs)), key)
        yield


@contextmanager
def unobserved() -> Iterator[None]:
    """Our own arithmetic, hidden from the modes and from autograd."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


@contextmanager
def no_loader_workers() -> Iterator[None]:
    """Every DataLoader loads in this process, whatever it was built with."""
    make_iterator = DataLoader._get_iterator

    def iterate(loader: DataLoader[Any]) -> Any:
        single = copy.copy(loader)
        vars(single).update(num_workers=0, timeout=0, persistent_workers=False, pin_memory=False)
        return make_iterator(single)

    with mock.patch.object(DataLoader, "__iter__", iterate):
        yield


@contextmanager
def no_loss_scaling() -> Iterator[None]:
    """Every GradScaler is disabled, and is as it was built afterwards."""
    disabled = property(lambda _: False, lambda scaler, value: vars(scaler).update(_enabled=value))
    with mock.patch.object(torch.amp.GradScaler, "_enabled", disabled, create=True):
        yield
