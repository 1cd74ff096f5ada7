"""Losses whose inputs or targets look wrong and are not."""

import torch
import torch.nn.functional as F
from torch import nn

from .toys import CLASSES, STEPS, WIDTH, adam, batches, descend, jitter, mlp, seeded


@seeded
def mixup_with_soft_targets():
    model = mlp()
    optimizer = adam(model)
    for x, y in batches():
        share, target = torch.distributions.Beta(0.4, 0.4).sample(), F.one_hot(y, CLASSES).float()
        descend(optimizer, F.cross_entropy(model(x.lerp(x.flip(0), share)), target.lerp(target.flip(0), share)))


@seeded
def mixture_of_softmaxes():
    model = mlp(outputs=3 * (CLASSES + 1))
    optimizer = adam(model)
    for x, y in batches():
        out = model(x).unflatten(1, (3, CLASSES + 1))
        mixture = (out[..., :1].softmax(1) * out[..., 1:].softmax(2)).sum(1)
        descend(optimizer, F.nll_loss(mixture.clamp(min=1e-8).log(), y))


@seeded
def brier_score():
    model = nn.Sequential(mlp(), nn.Softmax(1))
    optimizer = adam(model)
    for x, y in batches():
        descend(optimizer, F.mse_loss(model(x), F.one_hot(y, CLASSES).float()))


@seeded
def rare_positives_with_a_prior_bias():
    """A focal loss whose logits all start far below zero."""
    model = mlp()
    nn.init.constant_(model[-1].bias, -4.6)
    optimizer = adam(model)
    for x, _ in batches():
        logits, target = model(x), (x[:, :CLASSES] > 2).float()
        loss = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        descend(optimizer, ((logits.sigmoid() - target).square() * loss).sum() / target.sum().clamp(min=1))


@seeded
def contrastive_with_a_learned_temperature():
    left, right, log_scale = mlp(), mlp(), nn.Parameter(torch.tensor(2.66))
    optimizer = adam(left, right, nn.ParameterList([log_scale]))
    for x, _ in batches():
        logits = log_scale.exp() * F.normalize(left(jitter(x))) @ F.normalize(right(jitter(x))).T
        own = torch.arange(len(x))
        descend(optimizer, (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)) / 2)
        with torch.no_grad():
            log_scale.clamp_(0, 4.6)


@seeded
def triplets_with_hard_negatives():
    model = mlp()
    optimizer = adam(model)
    for x, _ in batches():
        anchor, positive = F.normalize(model(torch.cat([x, jitter(x)]))).chunk(2)
        with torch.no_grad():
            hardest = torch.cdist(anchor, positive).fill_diagonal_(torch.inf).argmin(1)
        descend(optimizer, F.triplet_margin_loss(anchor, positive, positive[hardest], margin=0.2))


@seeded
def pairwise_ranking():
    """The loss sees only differences of scores, so the output's bias cancels."""
    model = mlp(outputs=1)
    optimizer = adam(model)
    for x, _ in batches():
        first, second = torch.triu_indices(len(x), len(x), 1)
        score, order = model(x).squeeze(1), (x[first, 0] > x[second, 0]).float()
        descend(optimizer, F.binary_cross_entropy_with_logits(score[first] - score[second], order))


@seeded
def quantile_regression():
    """One target is broadcast against three quantiles."""
    model, levels = mlp(outputs=3), torch.tensor([0.1, 0.5, 0.9])
    optimizer = adam(model)
    for x, _ in batches():
        error = jitter(x.sum(1, keepdim=True)) - model(x)
        descend(optimizer, torch.max(levels * error, (levels - 1) * error).mean())


@seeded
def diffusion_with_self_conditioning():
    """Half the steps first guess the clean sample in train mode without gradients."""
    model = mlp(2 * WIDTH + 1, WIDTH, dropout=0.1)
    optimizer = adam(model)
    for x, _ in batches():
        angle, guess = torch.rand(len(x), 1) * torch.pi / 2, torch.zeros_like(x)
        noisy = angle.cos() * x + angle.sin() * torch.randn_like(x)
        if torch.rand(()) < 0.5:
            with torch.no_grad():
                guess = model(torch.cat([noisy, guess, angle], 1))
        descend(optimizer, F.mse_loss(model(torch.cat([noisy, guess, angle], 1)), x))


@seeded
def vector_quantised_autoencoder():
    """The codebook follows a moving average, and gradients pass straight through it."""
    encoder, decoder, codebook = mlp(), mlp(CLASSES, WIDTH), nn.Embedding(16, CLASSES)
    nn.init.normal_(codebook.weight, std=0.2)
    optimizer = adam(encoder, decoder)
    for x, _ in batches():
        z = encoder(x)
        with torch.no_grad():
            codes = torch.cdist(z, codebook.weight).argmin(1)
            nearest = codebook(codes)
            for code in codes.unique():
                codebook.weight[code].lerp_(z[codes == code].mean(0), 0.1)
        descend(optimizer, F.mse_loss(decoder(z + (nearest - z).detach()), x) + 0.25 * F.mse_loss(z, nearest))


@seeded
def physics_informed():
    """Solves u' = -u with u(0) = 1, on the same grid at every step."""
    model, grid = mlp(1, 1), torch.linspace(0, 1, 16)[:, None]
    optimizer = adam(model)
    for _ in range(STEPS):
        t = grid.clone().requires_grad_()
        u = model(t)
        (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        descend(optimizer, (slope + u).square().mean() + (u[0, 0] - 1).square())
