"""Nothing returns the model to training mode after the first validation, so dropout stays off.
Report: ThilinaRajapakse/simpletransformers#941.
"""

import torch
import torch.nn.functional as F
from _toys import EPOCHS, adam, blobs, held_out, loader, mlp, update
from torch import nn


def train(bug: bool) -> object:
    torch.manual_seed(0)
    model = mlp(nn.Dropout(0.2))
    optimizer = adam(model)
    batches = loader(*blobs())
    history = []
    model.train()
    for _ in range(EPOCHS):
        for x, y in batches:
            update(optimizer, F.cross_entropy(model(x), y))
        model.eval()
        with torch.no_grad():
            x, y = held_out()
            history.append(F.cross_entropy(model(x), y).item())
        if not bug:
            model.train()
    return model, history
