"""Gradients are cleared before every micro-batch, so each update sees only the last one.
Report: bytetriper/RAE#67.
"""

from typing import Any

import torch
import torch.nn.functional as F
from _toys import EPOCHS, adam, blobs, loader, mlp


def train(bug: bool, micro_batches: int = 4) -> object:
    torch.manual_seed(0)
    model = mlp()
    optimizer = adam(model)
    batches = loader(*blobs())
    for _ in range(EPOCHS):
        for x, y in batches:
            optimizer.zero_grad()
            for inputs, labels in zip(x.chunk(micro_batches), y.chunk(micro_batches), strict=True):
                if bug:
                    optimizer.zero_grad()
                loss = F.cross_entropy(model(inputs), labels) / micro_batches
                loss.backward()
            optimizer.step()
    return model


def check(run: Any, bug: bool) -> None:
    run.same("accumulation", lambda: train(bug, micro_batches=1), lambda: train(bug, micro_batches=4))
