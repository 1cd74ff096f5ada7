"""Unusual ways from a loss to new weights."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn.utils import clip_grad_norm_, get_total_norm
from torch.optim import swa_utils
from torch.utils.data import DataLoader

from .toys import BATCH, EPOCHS, ROWS, STEPS, adam, batches, descend, fit, mlp, points, seeded


@seeded
def warm_up_from_zero():
    model = mlp()
    optimizer = adam(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 1000)
    return fit(model, optimizer=optimizer, after_step=schedule.step)


@seeded
def scaler_skips_steps():
    """The first loss scale overflows float16, so the scaler skips steps until it has backed off."""
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    optimizer = adam(model)
    for x, y in batches(count=EPOCHS + 1):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


@seeded
def accumulation_with_clipping():
    """Three micro-batches a step, and two in the last step of an epoch."""
    model, loader = mlp(), DataLoader(points(11 * 4), 4, shuffle=True)
    optimizer = adam(model)
    for _ in range(EPOCHS):
        for index, (x, y) in enumerate(loader):
            group = min(3, len(loader) - index // 3 * 3)
            (F.cross_entropy(model(x), y) / group).backward()
            if index % 3 + 1 == group:
                clip_grad_norm_(model.parameters(), 0.25)
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)


@seeded
def full_batch_lbfgs():
    model, (x, y) = mlp(), points().tensors
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2, max_eval=6, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y) + 1e-2 * sum(p.square().sum() for p in model.parameters())
        loss.backward()
        return loss

    for _ in range(STEPS):
        optimizer.step(closure)


@seeded
def sharpness_aware():
    model = mlp()
    optimizer, weights = adam(model), list(model.parameters())
    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        with torch.no_grad():
            saved, norm = [p.clone() for p in weights], get_total_norm([p.grad for p in weights])
            for p in weights:
                p.add_(0.05 * p.grad / (norm + 1e-12))
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        with torch.no_grad():
            for p, old in zip(weights, saved, strict=True):
                p.copy_(old)
        optimizer.step()


@seeded
def sign_descent_by_hand():
    model = mlp()
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()
        with torch.no_grad():
            for p in model.parameters():
                p -= 1e-2 * p.grad.sign()
                p.grad = None


@seeded
def master_weights():
    model = mlp().bfloat16()
    masters = [p.detach().float().requires_grad_() for p in model.parameters()]
    optimizer, pairs = torch.optim.AdamW(masters, lr=1e-3), list(zip(model.parameters(), masters, strict=True))
    for x, y in batches():
        model.zero_grad()
        F.cross_entropy(model(x.bfloat16()).float(), y).backward()
        for p, master in pairs:
            master.grad = p.grad.float()
        clip_grad_norm_(masters, 1.0)
        optimizer.step()
        with torch.no_grad():
            for p, master in pairs:
                p.copy_(master)


@seeded
def optimizer_in_backward():
    model = mlp()
    optimizers = {p: torch.optim.Adam([p], lr=1e-2) for p in model.parameters()}

    def step(p):
        optimizers[p].step()
        optimizers[p].zero_grad()

    for p in model.parameters():
        p.register_post_accumulate_grad_hook(step)
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()


@seeded
def weight_averaging():
    """After each epoch, the average's batch statistics are estimated in train mode without gradients."""
    model, loader = mlp(norm=True), DataLoader(points(), BATCH, shuffle=True)
    optimizer, average = adam(model), swa_utils.AveragedModel(model)
    for _ in range(EPOCHS):
        average.update_parameters(fit(model, loader, optimizer))
        swa_utils.update_bn(loader, average)
    return average


@seeded
def per_sample_clipping_with_noise():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def loss(weights, x, y):
        return F.cross_entropy(functional_call(model, weights, x[None]), y[None])

    for x, y in batches():
        weights = {name: p.detach() for name, p in model.named_parameters()}
        grads = vmap(grad(loss), (None, 0, 0))(weights, x, y)
        norms = torch.cat([g.flatten(1) for g in grads.values()], 1).norm(dim=1)
        factors = 1 / norms.clamp(min=1)
        for name, p in model.named_parameters():
            p.grad = (torch.tensordot(factors, grads[name], 1) + torch.randn_like(p)) / len(x)
        optimizer.step()


@seeded
def maml():
    model = mlp(1, 1)
    optimizer = adam(model)
    for _ in range(STEPS):
        optimizer.zero_grad()
        for phase in 3 * torch.rand(2):
            support, query = torch.randn(2, BATCH, 1)
            weights = dict(model.named_parameters())
            inner = F.mse_loss(model(support), (support + phase).sin())
            grads = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
            fast = {name: p - 0.1 * g for (name, p), g in zip(weights.items(), grads, strict=True)}
            (F.mse_loss(functional_call(model, fast, query), (query + phase).sin()) / 2).backward()
        optimizer.step()


@seeded
def federated_averaging_with_server_momentum():
    server, clients = mlp(), [points(ROWS // 2) for _ in range(2)]
    optimizer = torch.optim.SGD(server.parameters(), lr=1.0, momentum=0.9)
    for _ in range(EPOCHS):
        replicas = [copy.deepcopy(server) for _ in clients]
        for replica, data in zip(replicas, clients, strict=True):
            fit(replica, batches(data, 1), torch.optim.SGD(replica.parameters(), lr=0.1))
        for name, p in server.named_parameters():
            p.grad = (p - torch.stack([replica.get_parameter(name) for replica in replicas]).mean(0)).detach()
        optimizer.step()


@seeded
def input_synthesis():
    """The input is optimised, and the network is a fixed critic."""
    model = mlp(norm=True, dropout=0.2).eval().requires_grad_(False)
    x, y = points(BATCH).tensors
    x = nn.Parameter(x)
    optimizer = torch.optim.Adam([x], lr=0.1)
    for _ in range(STEPS):
        descend(optimizer, F.cross_entropy(model(x), y) + 1e-2 * x.square().mean())
