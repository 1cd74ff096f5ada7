"""The distributed sampler is never told the epoch, so every epoch has the same batches in the same order.
Report: kan-bayashi/ParallelWaveGAN#177.
"""

import torch
from _toys import BATCH, EPOCHS, ROWS, adam, blobs, fit, mlp, on_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train(bug: bool) -> object:
    def work(rank: int) -> nn.Module:
        torch.manual_seed(0)
        model = DistributedDataParallel(mlp())
        optimizer = adam(model)
        dataset = TensorDataset(*blobs(2 * ROWS))
        sampler: DistributedSampler = DistributedSampler(dataset, rank=rank, shuffle=True)
        batches = DataLoader(dataset, batch_size=BATCH, sampler=sampler)
        for epoch in range(EPOCHS):
            if not bug:
                sampler.set_epoch(epoch)
            fit(model, optimizer, batches, epochs=1)
        return model.module

    return on_ranks(work, world=2)
