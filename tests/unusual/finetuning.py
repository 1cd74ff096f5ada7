"""Weights that are meant to stand still, and layers that are meant to be in the other mode."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.ao.quantization import FakeQuantize
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from .toys import CLASSES, EPOCHS, ROWS, WIDTH, adam, batches, descend, fit, mlp, points, seeded


class LoRA(nn.Module):
    def __init__(self, base, rank=2, alpha=4):
        super().__init__()
        self.base, self.scale = base.requires_grad_(False), alpha / rank
        self.a = nn.Linear(base.in_features, rank, bias=False)
        self.b = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + self.scale * self.b(self.a(x))


class Experts(nn.Module):
    """Switch routing, with more experts than a batch has rows."""

    def __init__(self, count=12):
        super().__init__()
        self.router = nn.Linear(WIDTH, count)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, CLASSES) for _ in range(count))

    def forward(self, x):
        gates = self.router(x).softmax(1)
        gate, choice = gates.max(1)
        out = x.new_zeros(len(x), CLASSES)
        for index in choice.unique().tolist():
            rows = choice == index
            out[rows] = gate[rows, None] * self.experts[index](x[rows])
        load = F.one_hot(choice, len(self.experts)).float().mean(0)
        return out, len(self.experts) * (load * gates.mean(0)).sum()


class Residual(nn.Module):
    def __init__(self, branch, drop=0.0, recompute=False):
        super().__init__()
        self.branch, self.drop, self.recompute = branch, drop, recompute

    def forward(self, x):
        if self.training and self.drop and torch.rand(()) < self.drop:
            return x
        update = checkpoint(self.branch, x, use_reentrant=False) if self.recompute else self.branch(x)
        return x + (update / (1 - self.drop) if self.training else update)


@seeded
def frozen_backbone_with_batch_norm_in_eval():
    model = nn.Sequential(mlp(outputs=WIDTH, norm=True), mlp(dropout=0.1))
    model.train()
    model[0].requires_grad_(False).eval()
    return fit(model, optimizer=torch.optim.AdamW(model.parameters(), lr=1e-2))


@seeded
def lora():
    model = mlp()
    model[0], model[-1] = LoRA(model[0]), LoRA(model[-1])
    return fit(model)


@seeded
def gradual_unfreezing():
    model, data = nn.Sequential(mlp(outputs=WIDTH), mlp(outputs=WIDTH), mlp()), points()
    model[:-1].requires_grad_(False)
    optimizer = adam(model)
    for epoch in range(EPOCHS):
        if epoch:
            block = model[-1 - epoch].requires_grad_(True)
            optimizer.add_param_group({"params": block.parameters(), "lr": 1e-2 / 2.6**epoch})
        fit(model, batches(data, 1), optimizer)


@seeded
def idle_experts():
    model = Experts()
    optimizer = adam(model)
    for x, y in batches():
        logits, imbalance = model(x)
        descend(optimizer, F.cross_entropy(logits, y) + 0.01 * imbalance)


@seeded
def unused_embedding_rows():
    table, head = nn.EmbeddingBag(2000, WIDTH, padding_idx=0, sparse=True), mlp()
    ids = torch.randint(1, 2000, (ROWS, 4))
    ids[::2, -1] = 0
    sparse = torch.optim.SparseAdam(table.parameters(), lr=1e-2)
    dense = adam(head)
    for x, y in batches(TensorDataset(ids, ids[:, 0] % CLASSES)):
        sparse.zero_grad()
        descend(dense, F.cross_entropy(head(table(x)), y))
        sparse.step()


@seeded
def layer_drop():
    return fit(nn.Sequential(*(Residual(mlp(outputs=WIDTH), drop) for drop in (0.2, 0.5)), mlp()))


@seeded
def checkpointed_dropout():
    block = Residual(mlp(outputs=WIDTH, dropout=0.3), recompute=True)
    return fit(nn.Sequential(nn.Linear(WIDTH, WIDTH), block, mlp()))


@seeded
def zero_initialised_branch_and_head():
    """As in DiT: the gradient reaches one layer further back with each of the first steps."""
    branch, head = mlp(outputs=WIDTH), nn.Linear(WIDTH, CLASSES)
    for parameter in (*branch[-1].parameters(), *head.parameters()):
        nn.init.zeros_(parameter)
    return fit(nn.Sequential(Residual(branch), head))


@seeded
def pruned_weights():
    model = mlp()
    for layer in (model[0], model[-1]):
        prune.l1_unstructured(layer, "weight", amount=0.8)
    return fit(model)


@seeded
def quantisation_aware():
    """The observers and the batch statistics are frozen for the last epoch."""
    model, data = nn.Sequential(FakeQuantize(), mlp(norm=True), FakeQuantize()), points()
    optimizer = adam(model)
    fit(model, batches(data, EPOCHS - 1), optimizer)
    model.apply(torch.ao.quantization.disable_observer)
    model[1][1].eval()
    return fit(model, batches(data, 1), optimizer)


@seeded
def monte_carlo_dropout():
    """Between epochs, dropout stays on to estimate the uncertainty on a pool."""
    model, data, pool = mlp(dropout=0.3), points(), torch.randn(16, WIDTH)
    optimizer, spreads = adam(model), []
    for _ in range(EPOCHS):
        fit(model.train(), batches(data, 1), optimizer)
        model.eval()
        model[-2].train()
        with torch.no_grad():
            spreads.append(torch.stack([model(pool).softmax(1) for _ in range(4)]).std(0))
    return spreads


@seeded
def entropy_minimisation_at_test_time():
    """Tent: only the norm's scale and shift adapt, on the statistics of each batch."""
    model = mlp(norm=True, dropout=0.2).eval().requires_grad_(False)
    norm = model[1].train().requires_grad_(True)
    norm.track_running_stats, norm.running_mean, norm.running_var = False, None, None
    optimizer = adam(model)
    for x, _ in batches(points(EPOCHS * ROWS), 1):
        logits = model(x)
        descend(optimizer, -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean())
