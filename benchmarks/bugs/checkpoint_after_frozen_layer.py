"""Reentrant checkpointing of a block whose input needs no gradient gives the block none, so only the head learns.
Report: huggingface/transformers#26221, huggingface/transformers#21381.
"""

from typing import Any

import torch
from _toys import CLASSES, FEATURES, WIDTH, adam, blobs, block, fit, loader
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class FineTuned(nn.Module):
    def __init__(self, bug: bool, checkpointing: bool) -> None:
        super().__init__()
        self.bug = bug
        self.checkpointing = checkpointing
        self.stem = nn.Linear(FEATURES, WIDTH).requires_grad_(False)
        self.body = block()
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        x = checkpoint(self.body, x, use_reentrant=self.bug) if self.checkpointing else self.body(x)
        return self.head(x)


def train(bug: bool, checkpointing: bool = True) -> object:
    torch.manual_seed(0)
    model = FineTuned(bug, checkpointing)
    return fit(model, adam(model), loader(*blobs()))


def check(run: Any, bug: bool) -> None:
    run.same("checkpointing", lambda: train(bug, checkpointing=False), lambda: train(bug, checkpointing=True))
