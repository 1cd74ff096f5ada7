"""Fetching a sample normalizes the stored one in place, so the data drift further with every epoch.
Report: pytorch/vision#680, facebookresearch/pycls#21.
"""

import torch
from _toys import BATCH, adam, blobs, fit, mlp
from torch import Tensor
from torch.utils.data import DataLoader, Dataset


class Readings(Dataset):
    def __init__(self, bug: bool) -> None:
        self.bug = bug
        points, self.y = blobs()
        self.x = 2 * points + 3
        self.mean, self.std = self.x.mean(0), self.x.std(0)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        sample = self.x[index] if self.bug else self.x[index].clone()
        sample -= self.mean
        sample /= self.std
        return sample, self.y[index]


def train(bug: bool) -> object:
    torch.manual_seed(0)
    model = mlp()
    return fit(model, adam(model), DataLoader(Readings(bug), batch_size=BATCH, shuffle=True))
