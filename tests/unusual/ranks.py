"""Two gloo ranks. Rank 0 runs in the calling process, and rank 1 in a fork of it."""

import contextlib
import functools
import multiprocessing
import os
import tempfile
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from .toys import BATCH, CLASSES, EPOCHS, ROWS, WIDTH, adam, batches, descend, fit, mlp, points, seed_all

WORLD, TIMEOUT = 2, 60


def _join(train, rank, store):
    dist.init_process_group("gloo", store, timedelta(seconds=TIMEOUT), WORLD, rank)
    try:
        seed_all(0)
        train(rank)
        dist.barrier()
    finally:
        dist.destroy_process_group()


def _on_two_ranks(train):
    """Turn a function of the rank into a program."""

    def child(store):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        _join(train, 1, store)

    @functools.wraps(train)
    def run():
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
            store = f"file://{folder}/store"
            other = multiprocessing.get_context("fork").Process(target=child, args=(store,))
            other.start()
            try:
                _join(train, 0, store)
                other.join(TIMEOUT)
            finally:
                other.kill()
                other.join()
            if other.exitcode:
                raise RuntimeError(f"rank 1 exited with {other.exitcode}")

    del run.__wrapped__  # the program takes no rank, and its signature must not show one
    return run


def _shard(data):
    sampler = DistributedSampler(data)
    loader = DataLoader(data, BATCH, sampler=sampler)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        yield from loader


@torch.no_grad()
def _average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= WORLD


@_on_two_ranks
def ranks_seeded_apart_with_a_padded_sampler(rank):
    """The wrapper broadcasts rank 0's weights, batch statistics are local, and an odd data set repeats one sample."""
    data = points(WORLD * ROWS - 1)
    seed_all(1 + rank)
    fit(DistributedDataParallel(mlp(norm=True, dropout=0.2)), _shard(data))


@_on_two_ranks
def ranks_accumulate_without_sync(rank):
    model = DistributedDataParallel(mlp())
    optimizer = adam(model)
    for index, (x, y) in enumerate(_shard(points(2 * WORLD * ROWS))):
        last = index % 2 == 1
        with contextlib.nullcontext() if last else model.no_sync():
            (F.cross_entropy(model(x), y) / 2).backward()
        if last:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()


@_on_two_ranks
def ranks_average_gradients_by_hand(rank):
    model = mlp()
    optimizer = adam(model)
    for x, y in _shard(points(WORLD * ROWS)):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        _average(p.grad for p in model.parameters())
        optimizer.step()


@_on_two_ranks
def ranks_slice_one_global_batch(rank):
    model = DistributedDataParallel(mlp())
    loader = DataLoader(points(WORLD * ROWS), WORLD * BATCH, shuffle=True, generator=torch.Generator().manual_seed(1))
    fit(model, ((x[rank::WORLD], y[rank::WORLD]) for _ in range(EPOCHS) for x, y in loader))


@_on_two_ranks
def local_sgd(rank):
    """The replicas drift apart for four steps, and are then averaged."""
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, (x, y) in enumerate(_shard(points(WORLD * ROWS)), 1):
        descend(optimizer, F.cross_entropy(model(x), y))
        if step % 4 == 0:
            _average(model.parameters())


@_on_two_ranks
def tensor_parallel(rank):
    """The ranks read the same batches, and each holds half of the hidden units."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1 + rank)
        half = nn.Sequential(nn.Linear(WIDTH, 8), nn.GELU(), nn.Linear(8, CLASSES, bias=False))
    optimizer = adam(half)
    for x, y in batches():
        partial = half(x)
        total = partial.detach().clone()
        dist.all_reduce(total)
        descend(optimizer, F.cross_entropy(total + (partial - partial.detach()), y))
