"""A one-cycle schedule sized in batches advances once an epoch, so training ends during its warm-up.
Report: pytorch/pytorch#65417.
"""

import torch
import torch.nn.functional as F
from _toys import EPOCHS, blobs, loader, mlp, update


def train(bug: bool) -> object:
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    batches = loader(*blobs())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.1, epochs=EPOCHS, steps_per_epoch=len(batches))
    for _ in range(EPOCHS):
        for x, y in batches:
            update(optimizer, F.cross_entropy(model(x), y))
            if not bug:
                scheduler.step()
        if bug:
            scheduler.step()
    return model
