"""The penalty is computed from a detached tensor, so it adds to the loss and nothing to the gradient.
Report: yifita/deep_cage#16.
"""

import torch
import torch.nn.functional as F
from _toys import CLASSES, EPOCHS, WIDTH, adam, blobs, loader, mlp, update
from torch import Tensor, nn


class Coder(nn.Module):
    def __init__(self, bug: bool) -> None:
        super().__init__()
        self.bug = bug
        self.encoder = mlp(outputs=WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        code = self.encoder(x)
        return self.head(code), code.detach() if self.bug else code


def train(bug: bool, penalty: float = 0.5) -> object:
    torch.manual_seed(0)
    model = Coder(bug)
    optimizer = adam(model)
    batches = loader(*blobs())
    for _ in range(EPOCHS):
        for x, y in batches:
            logits, code = model(x)
            update(optimizer, F.cross_entropy(logits, y) + penalty * code.square().mean())
    return model
