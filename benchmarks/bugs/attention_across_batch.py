"""Batch-first inputs go to an attention layer that expects the sequence first, so it mixes the rows of a batch.
Report: om-ai-lab/OmDet#19, IBM/TabFormer#14.
"""

from typing import Any

import numpy as np
import torch
from _toys import CLASSES, VOCAB, WIDTH, adam, counting, fit, loader
from torch import Tensor, nn


class StrideClassifier(nn.Module):
    def __init__(self, bug: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        if bug:
            self.attention = nn.MultiheadAttention(WIDTH, 2)
        else:
            self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        x = x + self.attention(x, x, x, need_weights=False)[0]
        return self.head(x.mean(1))


def train(bug: bool) -> object:
    torch.manual_seed(0)
    model = StrideClassifier(bug)
    tokens, following = counting()
    strides = (following[:, 0] - tokens[:, 0]) % VOCAB
    return fit(model, adam(model), loader(tokens, strides))


def check(run: Any, bug: bool) -> None:
    torch.manual_seed(0)
    tokens, _ = counting(rows=8)
    run.independent("rows of a batch", StrideClassifier(bug).eval(), tokens, changed=np.s_[4:], kept=np.s_[:4])
