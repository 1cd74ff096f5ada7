"""Layers kept in a Python list are not registered, so they are used but never trained or saved.
Report: asyml/texar-pytorch#72.
"""

import torch
from _toys import CLASSES, FEATURES, WIDTH, adam, blobs, block, fit, loader
from torch import Tensor, nn


class Stack(nn.Module):
    def __init__(self, bug: bool) -> None:
        super().__init__()
        self.stem = nn.Linear(FEATURES, WIDTH)
        blocks = [block() for _ in range(2)]
        self.blocks = blocks if bug else nn.ModuleList(blocks)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for layer in self.blocks:
            x = layer(x)
        return self.head(x)


def train(bug: bool) -> object:
    torch.manual_seed(0)
    model = Stack(bug)
    return fit(model, adam(model), loader(*blobs()))
