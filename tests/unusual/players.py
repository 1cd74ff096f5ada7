"""Several networks in one training: adversaries, teachers, targets and critics."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

from .toys import BATCH, CLASSES, EPOCHS, ROWS, STEPS, WIDTH, adam, batches, descend, follow, jitter, mlp, seeded


def _judged(logits, real):
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, real))


def _reward(state, action):
    return (action == state[:, :CLASSES].argmax(1)).float()


@seeded
def gan():
    """The generator's backward pass leaves gradients in the discriminator, which clears them before its own."""
    generator, discriminator = mlp(4, WIDTH, norm=True), mlp(outputs=1)
    g_optimizer, d_optimizer = adam(generator), adam(discriminator)
    for real, _ in batches():
        fake = generator(torch.randn(len(real), 4))
        descend(d_optimizer, _judged(discriminator(real), 0.9) + _judged(discriminator(fake.detach()), 0))
        descend(g_optimizer, _judged(discriminator(fake), 1))


@seeded
def wasserstein_gan_with_gradient_penalty():
    generator, critic = mlp(4, WIDTH), mlp(outputs=1)
    g_optimizer, c_optimizer = adam(generator), adam(critic)
    for step, (real, _) in enumerate(batches(), 1):
        with torch.no_grad():
            fake = generator(torch.randn(len(real), 4))
        between = real.lerp(fake, torch.rand(len(real), 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        descend(c_optimizer, critic(fake).mean() - critic(real).mean() + 10 * penalty)
        if step % 4 == 0:
            critic.requires_grad_(False)
            descend(g_optimizer, -critic(generator(torch.randn(BATCH, 4))).mean())
            critic.requires_grad_(True)


@seeded
def teacher_under_no_grad():
    teacher, student = mlp(norm=True, dropout=0.2).eval(), mlp(dropout=0.1)
    optimizer = adam(student)
    for x, y in batches():
        with torch.no_grad():
            soft = (teacher(x) / 2).softmax(1)
        logits = student(x)
        imitation = 4 * F.kl_div((logits / 2).log_softmax(1), soft, reduction="batchmean")
        descend(optimizer, imitation + F.cross_entropy(logits, y))


@seeded
def byol():
    """The target network runs in train mode without gradients."""
    online, predictor = mlp(outputs=WIDTH, norm=True), mlp(outputs=WIDTH, norm=True)
    target, optimizer = copy.deepcopy(online).requires_grad_(False), adam(online, predictor)
    for x, _ in batches():
        views = jitter(x), jitter(x)
        with torch.no_grad():
            goals = [target(view) for view in reversed(views)]
        agreement = sum(F.cosine_similarity(predictor(online(v)), g) for v, g in zip(views, goals, strict=True))
        descend(optimizer, 4 - 2 * agreement.mean())
        follow(target, online, 0.01)


@seeded
def adversarial_training():
    """The examples are searched for in eval mode, and learned from in train mode."""
    model = mlp(norm=True, dropout=0.1)
    optimizer = adam(model)
    for x, y in batches():
        model.eval()
        delta = torch.empty_like(x).uniform_(-0.1, 0.1)
        for _ in range(2):
            delta.requires_grad_()
            F.cross_entropy(model(x + delta), y).backward()
            delta = (delta.detach() + 0.05 * delta.grad.sign()).clamp(-0.1, 0.1)
        model.train()
        descend(optimizer, F.cross_entropy(model(x + delta), y))


@seeded
def pseudo_labels_above_a_threshold():
    """FixMatch: labels come from a train-mode pass, and early on none is confident enough to count."""
    model = mlp(norm=True)
    optimizer = adam(model)
    for (x, y), (unlabelled, _) in zip(batches(), batches(), strict=True):
        logits, weak, strong = model(torch.cat([x, jitter(unlabelled), F.dropout(unlabelled, 0.3)])).chunk(3)
        confidence, guess = weak.detach().softmax(1).max(1)
        consistency = F.cross_entropy(strong, guess, reduction="none") * (confidence > 0.95)
        descend(optimizer, F.cross_entropy(logits, y) + consistency.mean())


@seeded
def deep_q_learning():
    model, state = mlp(), torch.randn(ROWS, WIDTH)
    target, optimizer = copy.deepcopy(model), adam(model)
    action, following = torch.randint(CLASSES, (ROWS,)), state.roll(1, 1)
    reward = _reward(state, action)
    for step in range(1, STEPS + 1):
        rows = torch.randint(ROWS, (BATCH,))
        with torch.no_grad():
            best = model(following[rows]).argmax(1, keepdim=True)
            goal = reward[rows, None] + 0.9 * target(following[rows]).gather(1, best)
        optimizer.zero_grad()
        F.smooth_l1_loss(model(state[rows]).gather(1, action[rows, None]), goal).backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()
        if step % 4 == 0:
            target.load_state_dict(model.state_dict())


@seeded
def proximal_policy_optimisation():
    """Each rollout is learned from several times."""
    policy, value = mlp(), mlp(outputs=1)
    optimizer = adam(policy, value)
    for _ in range(EPOCHS):
        state = torch.randn(ROWS, WIDTH)
        with torch.no_grad():
            old = Categorical(logits=policy(state))
            action = old.sample()
            reward = _reward(state, action)
            advantage = reward - value(state).squeeze(1)
        for _ in range(4):
            new = Categorical(logits=policy(state))
            ratio = (new.log_prob(action) - old.log_prob(action)).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) + 0.01 * new.entropy()
            descend(optimizer, 0.5 * F.mse_loss(value(state).squeeze(1), reward) - gain.mean())


@seeded
def direct_preference_optimisation():
    """Dropout is off throughout, so that the policy starts equal to its reference."""
    policy = mlp(dropout=0.1).eval()
    reference, optimizer = copy.deepcopy(policy).requires_grad_(False), adam(policy)
    for x, y in batches():
        pair = torch.stack([y, (y + 1) % CLASSES], 1)
        chosen, rejected = (policy(x).log_softmax(1) - reference(x).log_softmax(1)).gather(1, pair).unbind(1)
        descend(optimizer, -F.logsigmoid(0.1 * (chosen - rejected)).mean())
