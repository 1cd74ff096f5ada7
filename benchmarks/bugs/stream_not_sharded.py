"""Every loader worker reads the whole of an iterable data set, so each batch arrives once per worker.
Report: huggingface/datasets#3423, huggingface/nanoVLM#200.
"""

from collections.abc import Iterator

import torch
from _toys import BATCH, adam, blobs, fit, mlp, seeded
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class Stream(IterableDataset):
    def __init__(self, bug: bool) -> None:
        self.bug = bug
        self.x, self.y = blobs()
        self.epoch = 0

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        order = torch.randperm(len(self.x), generator=seeded(self.epoch))
        worker = get_worker_info()
        if worker is not None and not self.bug:
            order = order[worker.id :: worker.num_workers]
        for index in order:
            yield self.x[index], self.y[index]


def train(bug: bool) -> object:
    torch.manual_seed(0)
    model = mlp()
    optimizer = adam(model)
    stream = Stream(bug)
    batches = DataLoader(stream, batch_size=BATCH, num_workers=2, multiprocessing_context="fork")
    for epoch in range(3):
        stream.epoch = epoch
        fit(model, optimizer, batches, epochs=1)
    return model
