"""The model returns probabilities to a loss that expects logits, so softmax is applied twice.
Report: Lightning-Universe/lightning-bolts#654.
"""

import torch
import torch.nn.functional as F
from _toys import adam, blobs, fit, loader, mlp
from torch import Tensor, nn


class Classifier(nn.Module):
    def __init__(self, bug: bool) -> None:
        super().__init__()
        self.bug = bug
        self.layers = mlp()

    def forward(self, x: Tensor) -> Tensor:
        scores = self.layers(x)
        return F.softmax(scores, dim=1) if self.bug else scores


def train(bug: bool) -> object:
    torch.manual_seed(0)
    model = Classifier(bug)
    return fit(model, adam(model), loader(*blobs()))
