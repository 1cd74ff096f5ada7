"""Packed documents get positions of their own but share one causal mask, so each reads the ones before it.
Report: huggingface/nanoVLM#204, huggingface/transformers#46634.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from _toys import ROWS, VOCAB, WIDTH, adam, block, counting, fit, loader
from torch import Tensor, nn

LENGTH = 8


class PackedModel(nn.Module):
    def __init__(self, bug: bool) -> None:
        super().__init__()
        self.bug = bug
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.position = nn.Embedding(LENGTH, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.head = nn.Sequential(block(), nn.Linear(WIDTH, VOCAB))

    def forward(self, tokens: Tensor) -> Tensor:
        index = torch.arange(tokens.shape[1])
        document = index // LENGTH
        mask = index[:, None] >= index
        if not self.bug:
            mask = mask & (document[:, None] == document)
        x = self.embedding(tokens) + self.position(index % LENGTH)
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        return self.head(x + F.scaled_dot_product_attention(q, k, v, attn_mask=mask))


def packed(rows: int) -> tuple[Tensor, Tensor]:
    tokens, following = counting(2 * rows, LENGTH)
    return tokens.reshape(rows, -1), following.reshape(rows, -1)


def train(bug: bool) -> object:
    torch.manual_seed(0)
    model = PackedModel(bug)
    return fit(model, adam(model), loader(*packed(ROWS)))


def check(run: Any, bug: bool) -> None:
    torch.manual_seed(0)
    tokens, _ = packed(4)
    run.independent("documents", PackedModel(bug).eval(), tokens, changed=np.s_[:, :LENGTH], kept=np.s_[:, LENGTH:])
