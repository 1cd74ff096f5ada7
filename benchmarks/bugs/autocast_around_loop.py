"""One autocast region spans all the steps, so its cache keeps serving the casts of the initial weights.
Report: X-GenGroup/Flow-Factory#186.
"""

import torch
import torch.nn.functional as F
from _toys import EPOCHS, adam, blobs, fit, loader, mlp, update


def train(bug: bool) -> object:
    torch.manual_seed(0)
    model = mlp()
    optimizer = adam(model)
    batches = loader(*blobs())
    if bug:
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return fit(model, optimizer, batches)
    for _ in range(EPOCHS):
        for x, y in batches:
            with torch.autocast("cpu", dtype=torch.bfloat16):
                loss = F.cross_entropy(model(x), y)
            update(optimizer, loss)
    return model
