"""The backward pass of an all-gather keeps only its own rank's gradient, so a contrastive loss trains differently on
two ranks.
Report: lightly-ai/lightly#1528.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from _toys import BATCH, EPOCHS, FEATURES, blobs, loader, mlp, on_ranks, update
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, bug: bool) -> Tensor:
        ctx.bug = bug
        parts = [torch.empty_like(local) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, local.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        total = gradients[0].contiguous().clone()
        if not ctx.bug:
            dist.all_reduce(total)
        return total.chunk(dist.get_world_size())[dist.get_rank()], None


def train(bug: bool, world: int = 2) -> object:
    def work(rank: int) -> nn.Module:
        torch.manual_seed(0)
        model = DistributedDataParallel(mlp(outputs=FEATURES))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        points, _ = blobs()
        batches = loader(points, points + 0.5 * torch.randn_like(points))
        own = torch.arange(BATCH).chunk(world)[rank]
        for _ in range(EPOCHS):
            for first, second in batches:
                queries, keys = F.normalize(model(torch.cat([first[own], second[own]])), dim=1).chunk(2)
                similarities = queries @ Gather.apply(keys, bug).T
                update(optimizer, F.cross_entropy(similarities / 0.2, own))
        return model.module

    return on_ranks(work, world)


def check(run: Any, bug: bool) -> None:
    run.same("ranks", lambda: train(bug, world=1), lambda: train(bug, world=2))
