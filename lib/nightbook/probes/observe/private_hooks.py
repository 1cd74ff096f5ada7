"""Torch's private API that the audit hooks into: clipping, and the inside of a DataLoader."""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import utils
from torch.nn.utils import clip_grad
from torch.utils.data import DataLoader
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

from nightbook.probes.observe import fingerprints
from nightbook.probes.observe.private import around


@contextmanager
def around_clipping(handle: Callable[[Callable[[], Any], list[Tensor], float, bool], Any]) -> Iterator[None]:
    """`handle` is given the work to do, the parameters or their gradients, the limit, and whether that is passed.

    It hooks the insides of both functions, since a program may have imported them by name already.
    """

    def by_norm(
        real: Callable[..., None], parameters: Any, max_norm: Any, total_norm: Tensor, *more: Any, **named: Any
    ) -> None:
        tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        work = partial(real, tensors, max_norm, total_norm, *more, **named)
        handle(work, tensors, float(max_norm), fingerprints.largest(total_norm) > max_norm)

    def grouped(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(2)
        if caller.f_code.co_name == "clip_grad_value_" and (gradients := caller.f_locals["grads"]):
            limit = caller.f_locals["clip_value"]
            handle(lambda: None, gradients, limit, any(fingerprints.largest(one) > limit for one in gradients))
        return real(*args, **kwargs)

    with (
        around(clip_grad, "_clip_grads_with_norm_", by_norm),
        around(utils, "clip_grads_with_norm_", by_norm),
        around(clip_grad, "_group_tensors_by_device_and_dtype", grouped),
    ):
        yield


def around_next_index(handle: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Of a loader's iterator. With workers, it is asked ahead of the batches."""
    return around(_BaseDataLoaderIter, "_next_index", handle)


def around_next_batch(handle: Callable[..., Any]) -> AbstractContextManager[Any]:
    return around(_BaseDataLoaderIter, "__next__", handle)


class _Asking:
    def __init__(self, own: Callable[[int], None] | None, question: Callable[[Callable[[], Any]], Any]) -> None:
        self._own, self._question = own, question

    def __call__(self, worker: int) -> None:
        if self._own:
            self._own(worker)
        fetch = _MapDatasetFetcher.fetch
        _MapDatasetFetcher.fetch = lambda fetcher, index: self._question(lambda: fetch(fetcher, index))  # type: ignore[method-assign]


def ask_workers(loader: DataLoader[Any], index: Any, question: Callable[[Callable[[], Any]], Any]) -> Sequence[Any]:
    """Start up to two workers as an epoch would. Each calls `question` with a function that loads the batch `index`."""
    twin, count = copy.copy(loader), min(loader.num_workers, 2)
    vars(twin)["sampler" if loader.batch_sampler is None else "batch_sampler"] = [index] * count
    vars(twin).update(num_workers=count, persistent_workers=False, pin_memory=False, generator=None, timeout=60)
    vars(twin).update(worker_init_fn=_Asking(loader.worker_init_fn, question), in_order=True)
    return list(DataLoader._get_iterator(twin))
