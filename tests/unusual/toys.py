"""The data, models and loop that the programs share."""

import functools
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WIDTH, CLASSES, BATCH = 8, 4, 8
EPOCHS, STEPS_PER_EPOCH = 3, 4
STEPS, ROWS = EPOCHS * STEPS_PER_EPOCH, BATCH * STEPS_PER_EPOCH


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def seeded(program):
    @functools.wraps(program)
    def run():
        seed_all(0)
        return program()

    return run


def points(rows=ROWS):
    x = torch.randn(rows, WIDTH)
    return TensorDataset(x, x[:, :CLASSES].argmax(1))


def epochs(loader, count=EPOCHS):
    for _ in range(count):
        yield from loader


def batches(data=None, count=EPOCHS):
    return epochs(DataLoader(points() if data is None else data, BATCH, shuffle=True), count)


def mlp(inputs=WIDTH, outputs=CLASSES, *, norm=False, dropout=0.0):
    layers = [nn.Linear(inputs, 16, bias=not norm)]
    if norm:
        layers.append(nn.BatchNorm1d(16))
    layers.append(nn.GELU())
    if dropout:
        layers.append(nn.Dropout(dropout))
    return nn.Sequential(*layers, nn.Linear(16, outputs))


def adam(*modules, lr=1e-2):
    return torch.optim.Adam([p for module in modules for p in module.parameters() if p.requires_grad], lr=lr)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def fit(model, data=None, optimizer=None, after_step=None):
    """Train a classifier on an iterable of batches."""
    optimizer = optimizer or adam(model)
    for x, y in batches() if data is None else data:
        descend(optimizer, F.cross_entropy(model(x), y))
        if after_step:
            after_step()
    return model


def jitter(x):
    return x + 0.1 * torch.randn_like(x)


@torch.no_grad()
def follow(target, source, rate):
    for slow, fast in zip(target.parameters(), source.parameters(), strict=True):
        slow.lerp_(fast, rate)
