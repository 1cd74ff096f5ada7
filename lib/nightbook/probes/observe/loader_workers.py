"""Running code in a loader's workers. It uses torch's private API."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils.fetch import _MapDatasetFetcher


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
