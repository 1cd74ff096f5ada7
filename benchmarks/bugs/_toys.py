"""Toy data, models and loops that the bug programs share."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterable
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

FEATURES = 8
CLASSES = 4
WIDTH = 32
VOCAB = 16
BATCH = 16
ROWS = 64
EPOCHS = 5

Batches = Iterable[tuple[Tensor, Tensor]]


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def blobs(rows: int = ROWS, seed: int = 1) -> tuple[Tensor, Tensor]:
    """Points around one centre per class. The centres are the same for every seed."""
    centres = torch.randn(CLASSES, FEATURES, generator=seeded(0))
    generator = seeded(seed)
    y = torch.randint(CLASSES, (rows,), generator=generator)
    return centres[y] + torch.randn(rows, FEATURES, generator=generator), y


def held_out() -> tuple[Tensor, Tensor]:
    return blobs(seed=2)


def counting(rows: int = ROWS, length: int = 8) -> tuple[Tensor, Tensor]:
    """Tokens that count up by a stride of each row's own, and the next token at each position."""
    generator = seeded(1)
    start = torch.randint(VOCAB, (rows, 1), generator=generator)
    stride = torch.randint(1, 4, (rows, 1), generator=generator)
    tokens = (start + stride * torch.arange(length + 1)) % VOCAB
    return tokens[:, :-1], tokens[:, 1:]


def loader(*tensors: Tensor, seed: int = 3) -> DataLoader:
    return DataLoader(TensorDataset(*tensors), batch_size=BATCH, shuffle=True, generator=seeded(seed))


def mlp(*after_first: nn.Module, outputs: int = CLASSES) -> nn.Sequential:
    return nn.Sequential(nn.Linear(FEATURES, WIDTH), *after_first, nn.ReLU(), nn.Linear(WIDTH, outputs))


def block() -> nn.Sequential:
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU())


def adam(model: nn.Module, lr: float = 1e-2) -> torch.optim.Adam:
    return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=lr)


def update(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def fit(model: nn.Module, optimizer: torch.optim.Optimizer, batches: Batches, epochs: int = EPOCHS) -> nn.Module:
    """Minimize cross-entropy. The classes are the output's last dimension."""
    for _ in range(epochs):
        model.train()
        for x, y in batches:
            update(optimizer, F.cross_entropy(model(x).flatten(0, -2), y.flatten()))
    return model


@torch.no_grad()
def evaluate(model: nn.Module, x: Tensor, y: Tensor) -> float:
    """The cross-entropy in evaluation mode, in which the model is left."""
    model.eval()
    return F.cross_entropy(model(x), y).item()


def on_ranks(work: Callable[[int], object], world: int) -> object:
    """Run work(rank) on each rank of a gloo group on loopback. Rank 0 is this process, and gives the result."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

    def member(rank: int, store: str) -> object:
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world, timeout=timedelta(seconds=60))
        try:
            result = work(rank)
            dist.barrier()
            return result
        finally:
            dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{folder}/store"
        fork = multiprocessing.get_context("fork")
        others = [fork.Process(target=member, args=(rank, store)) for rank in range(1, world)]
        for process in others:
            process.start()
        try:
            result = member(0, store)
        finally:
            for process in others:
                process.join()
    if any(process.exitcode for process in others):
        raise RuntimeError(f"ranks 1 and up exited with {[process.exitcode for process in others]}")
    return result
