"""Validation runs in training mode, so batch norm uses the held-out batch's statistics and keeps them.
Report: fxia22/pointnet.pytorch#19, princeton-vl/pytorch_stacked_hourglass#44.
"""

import torch
import torch.nn.functional as F
from _toys import CLASSES, EPOCHS, FEATURES, WIDTH, adam, blobs, fit, held_out, loader
from torch import nn


def train(bug: bool) -> object:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(FEATURES, WIDTH, bias=False), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Linear(WIDTH, CLASSES)
    )
    optimizer = adam(model)
    batches = loader(*blobs())
    history = []
    for _ in range(EPOCHS):
        fit(model, optimizer, batches, epochs=1)
        if not bug:
            model.eval()
        with torch.no_grad():
            x, y = held_out()
            history.append(F.cross_entropy(model(x), y).item())
    return model, history
