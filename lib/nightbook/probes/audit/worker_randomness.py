"""Trying whether a loader's workers repeat their random numbers, whatever generator they draw from.

Each worker loads the same samples again and again. If they vary, it draws; if they vary as another's do, it repeats.
"""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from nightbook.probes.float64.randomness import seeded
from nightbook.probes.observe import fingerprints, loader_workers

_SAMPLES, _LOADS = 8, 8
_VARIED = 3  # different results among the loads, so that two rows of them are not equal by chance
_OWN = "a generator of the data set's own"
# How to read, restore and seed each of the global generators.
_GLOBAL: dict[str, tuple[Callable[[], Any], Callable[[Any], Any], Callable[[int], Any]]] = {
    "Python's random": (random.getstate, random.setstate, random.seed),
    "NumPy's global generator": (np.random.get_state, np.random.set_state, np.random.seed),
    "torch's generator": (torch.get_rng_state, torch.set_rng_state, torch.default_generator.manual_seed),
}

_Rows = dict[str, list[int]]


def repeats(loader: DataLoader[Any], index: Any, *, anew_each_epoch: bool) -> tuple[str, str] | tuple[()] | None:
    """Among what the numbers repeat, and their generator. Empty if they do not, and None if nothing could be seen."""
    index = index[:_SAMPLES] if isinstance(index, list) else index
    try:
        first = _ask(loader, index, 1)
        if not first[0]:
            return None
        if len(first) > 1 and (generator := _shared(*first)):
            return "worker", generator
        like_ours = not (anew_each_epoch or loader.persistent_workers or _knows_the_epoch(loader))
        if like_ours and (generator := _shared(first[0], _ask(loader, index, 2)[0])):
            return "epoch", generator
    except Exception:  # a data set may refuse to give a sample twice
        return None
    return ()


def _ask(loader: DataLoader[Any], index: Any, epoch: int) -> list[_Rows]:
    with seeded(epoch):
        return list(loader_workers.ask_workers(loader, index, _rows))


def _shared(one: _Rows, other: _Rows) -> str:
    return next((generator for generator, row in one.items() if other.get(generator) == row), "")


def _knows_the_epoch(loader: DataLoader[Any]) -> bool:
    """Then it may seed from that, which an epoch of ours does not change."""
    start = loader.worker_init_fn
    code = getattr(getattr(start, "func", start), "__code__", None)
    names = [*dir(start), *(code.co_names + code.co_varnames + code.co_freevars if code else ())]
    dataset: Any = loader.dataset
    while dataset is not None:
        names += dir(dataset)
        dataset = getattr(dataset, "__dict__", {}).get("dataset")
    return any(name.lower().endswith("epoch") for name in names)


def _rows(load: Callable[[], Any]) -> _Rows:
    """In a worker: for each generator, the digests of loads during which the global ones but it stand still."""
    states = {name: get() for name, (get, _, _) in _GLOBAL.items()}

    def once(free: str) -> int:
        for name, (_, restore, seed) in _GLOBAL.items():
            restore(states[name]) if name == free else seed(0)
        batch = load()
        if free in states:
            states[free] = _GLOBAL[free][0]()
        return fingerprints.digest(batch)

    rows = {}
    for free in (_OWN, *_GLOBAL):
        row = [once(free), once(free)]
        if row[0] != row[1]:
            row += [once(free) for _ in range(_LOADS - 2)]
        if len(set(row)) >= _VARIED:
            rows[free] = row
    return rows
