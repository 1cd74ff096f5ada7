"""Loaders that repeat samples or an order on purpose, and workers seeded in the various right ways."""

import random
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler, get_worker_info

from .toys import BATCH, EPOCHS, ROWS, STEPS, STEPS_PER_EPOCH, WIDTH, adam, descend, epochs, fit, mlp, points, seeded


class Noisy(Dataset):
    """Adds `noise(dataset, index)` to each sample."""

    def __init__(self, noise):
        self.data, self.noise, self.epoch, self.rng = points(), noise, 0, np.random.default_rng(0)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + 0.1 * torch.as_tensor(self.noise(self, index), dtype=x.dtype), y


class Shards(IterableDataset):
    """All workers draw the same permutation, and each takes its own part of it."""

    def __init__(self):
        self.data, self.epoch = points(), 0

    def __iter__(self):
        worker = get_worker_info()
        order = torch.randperm(len(self.data), generator=torch.Generator().manual_seed(self.epoch))
        for index in order[worker.id :: worker.num_workers]:
            yield self.data[index]


def _with_workers(data, **options):
    loader, model = DataLoader(data, BATCH, num_workers=2, multiprocessing_context="fork", **options), mlp()
    optimizer = adam(model)
    for epoch in range(EPOCHS):
        data.epoch = epoch
        fit(model, loader, optimizer)
    return model


@seeded
def loader_in_time_order():
    """The state of the recurrent network carries from batch to batch, so the loader must not shuffle."""
    series = (0.3 * torch.arange(ROWS + 1.0)).sin()[:, None]
    loader = DataLoader(list(pairwise(series)), BATCH, shuffle=False)
    rnn, head = torch.nn.GRU(1, WIDTH), mlp(outputs=1)
    optimizer = adam(rnn, head)
    for _ in range(EPOCHS):
        state = None
        for x, y in loader:
            out, state = rnn(x, state)
            descend(optimizer, F.mse_loss(head(out), y))
            state = state.detach()


@seeded
def balanced_sampling_with_replacement():
    data = points()
    labels = data.tensors[1]
    sampler = WeightedRandomSampler(1 / labels.bincount()[labels], len(data))
    return fit(mlp(), epochs(DataLoader(data, BATCH, sampler=sampler)))


@seeded
def repeated_augmentation():
    """Each batch holds two differently augmented copies of its samples."""
    data = Noisy(lambda *_: torch.randn(WIDTH))
    orders = [torch.randperm(ROWS).repeat_interleave(2)[:ROWS].tolist() for _ in range(EPOCHS)]
    return fit(mlp(), (batch for order in orders for batch in DataLoader(data, BATCH, sampler=order)))


@seeded
def validation_with_fixed_noise():
    """Every validation draws the same corruption, and leaves the training's random numbers alone."""
    model, training = mlp(norm=True, dropout=0.2), DataLoader(points(), BATCH, shuffle=True)
    optimizer, validation, losses = adam(model), DataLoader(Noisy(lambda *_: torch.randn(WIDTH)), BATCH), []
    for _ in range(EPOCHS):
        fit(model.train(), training, optimizer).eval()
        with torch.random.fork_rng(devices=[]), torch.inference_mode():
            torch.manual_seed(1)
            losses.append(sum(F.cross_entropy(model(x), y).item() for x, y in validation))
    return losses


@seeded
def seed_from_the_step_number():
    """A resumed run draws the same batches and dropout masks as an unbroken one."""
    data = points(STEPS_PER_EPOCH * ROWS)

    def draw():
        for step in range(STEPS):
            torch.manual_seed(1000 + step)
            yield data[torch.randint(len(data), (BATCH,))]

    return fit(mlp(dropout=0.2), draw())


@seeded
def workers_seeded_by_torch():
    return _with_workers(Noisy(lambda *_: torch.randn(WIDTH) * random.random()), shuffle=True)


@seeded
def persistent_workers_seeded_from_the_initial_seed():
    return _with_workers(
        Noisy(lambda *_: np.random.randn(WIDTH)),
        shuffle=True,
        persistent_workers=True,
        generator=torch.Generator().manual_seed(0),
        worker_init_fn=lambda _: np.random.seed(torch.initial_seed() % 2**32),
    )


@seeded
def workers_with_their_own_generators():
    def reseed(_):
        worker = get_worker_info()
        worker.dataset.rng = np.random.default_rng(worker.seed)

    return _with_workers(Noisy(lambda data, _: data.rng.normal(size=WIDTH)), shuffle=True, worker_init_fn=reseed)


@seeded
def samples_seeded_by_epoch_and_index():
    data = Noisy(lambda data, index: np.random.default_rng([data.epoch, index]).normal(size=WIDTH))
    return _with_workers(data, shuffle=True)


@seeded
def iterable_sharded_across_workers():
    return _with_workers(Shards())
