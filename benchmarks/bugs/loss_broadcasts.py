"""A column of predictions minus a vector of targets is a square matrix, so the model learns only the mean.
Report: manzilzaheer/DeepSets#2.
"""

import torch
from _toys import EPOCHS, adam, blobs, loader, mlp, update


def train(bug: bool) -> object:
    torch.manual_seed(0)
    model = mlp(outputs=1)
    optimizer = adam(model)
    points, _ = blobs()
    batches = loader(points, points[:, 0] - 0.5 * points[:, 1])
    for _ in range(EPOCHS):
        for x, y in batches:
            prediction = model(x) if bug else model(x).squeeze(1)
            update(optimizer, ((prediction - y) ** 2).mean())
    return model
