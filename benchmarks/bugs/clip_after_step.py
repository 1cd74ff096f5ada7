"""Gradients are clipped once the optimizer has already used them, so no update is ever limited.
Report: awslabs/graphstorm#1366, jongwook/onsets-and-frames#24.
"""

import torch
import torch.nn.functional as F
from _toys import EPOCHS, blobs, loader, mlp
from torch import nn


def train(bug: bool, max_norm: float = 0.5) -> object:
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    batches = loader(*blobs())
    for _ in range(EPOCHS):
        for x, y in batches:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            if not bug:
                nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            optimizer.step()
            if bug:
                nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    return model
