"""Two ways of running one training are the same, differ, or cannot be compared."""

import copy
import re
from functools import partial

import numpy as np
import pytest
import torch
from auditing import only
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from nightbook.errors import UsageError


def train(pieces=1, *, bug="", middle=nn.Identity, resume=None, seed=0, data=0, steps=4, depth=1, recompute=False):
    def build():
        layers = [layer for _ in range(depth) for layer in (nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU())]
        model = nn.Sequential(nn.Embedding(12, 8), nn.Flatten(0, 1), *layers, middle(), nn.Linear(8, 12))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3)

    torch.manual_seed(seed)
    parts, samples = build(), np.random.default_rng(data)
    for step in range(steps):
        if step == resume:
            saved, state = copy.deepcopy([part.state_dict() for part in parts]), torch.get_rng_state()
            parts = build()
            for name, part, kept in zip(("weights", "moments", "schedule"), parts, saved, strict=True):
                if bug != name:
                    part.load_state_dict(kept)
            if bug != "generator":
                torch.set_rng_state(state)
            samples = np.random.default_rng(data) if bug == "position" else samples
        model, optimizer, schedule = parts
        lengths = np.sort(samples.integers(2, 9, size=8))
        tokens = torch.from_numpy(samples.integers(1, 12, size=(8, 8)) * (np.arange(8) < lengths[:, None]))
        for rows in tokens.chunk(pieces):
            rows = rows[:, : int(rows.count_nonzero(1).max())]  # each piece is padded by itself
            logits = checkpoint(model, rows, use_reentrant=False) if recompute else model(rows)
            total = F.cross_entropy(logits, (rows.flatten() * 5) % 12, ignore_index=0, reduction="sum")
            (total / (pieces * rows.count_nonzero() if bug == "means" else tokens.count_nonzero())).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


DROPOUT = {"middle": nn.Dropout}
CASES = {
    "accumulated": ({}, {"pieces": 4}, "pass .*4 steps are the same, in float64.$"),
    "deep": ({"depth": 40}, {"pieces": 4}, "pass"),
    "with dropout": (DROPOUT, {"pieces": 4}, "pass .*Dropout was off"),
    "mean of means": (DROPOUT, {"pieces": 4, "bug": "means"}, "fail .*step 0, the gradient of 0.weight.*weighted"),
    "checkpointed": (DROPOUT, {"recompute": True}, "pass .*float64.$"),
    "resumed": (DROPOUT, {"resume": 2}, "pass .*float64.$"),
    "weights lost": ({}, {"resume": 2, "bug": "weights"}, "fail .*step 2, 0.weight .*saved, loaded"),
    "moments lost": ({}, {"resume": 2, "bug": "moments"}, "fail .*step 2, the update.*restores of the optimizer"),
    "schedule lost": ({}, {"resume": 2, "bug": "schedule"}, "fail .*step 3.*lr is 0.001 in the first, and 0.01 in"),
    "generator lost": (DROPOUT, {"resume": 2, "bug": "generator"}, "fail .*step 2.*random generators"),
    "position lost": ({}, {"resume": 2, "bug": "position"}, "fail .*step 2.*data's position"),
    "a step short": ({}, {"steps": 3}, "fail .*4 optimizer steps, and the second 3"),
    "other weights": ({}, {"seed": 1}, "skipped .*begin from other weights"),
    "other samples": ({}, {"data": 1}, "skipped .*other samples at step 0"),
    "batch norm": ({"middle": partial(nn.BatchNorm1d, 8)}, {"pieces": 2}, "skipped .*Batch norm"),
    "noise": ({"middle": Noise}, {"pieces": 2}, "skipped .*random numbers in other pieces"),
    "no step": ({}, {"steps": 0}, "skipped .*no optimizer step"),
}


@pytest.mark.parametrize("case", CASES)
def test_two_trainings(run, case):
    both, second, expected = CASES[case]
    run.same("two", partial(train, **both), partial(train, **both, **second))
    assert re.match(expected, f"{only(run).outcome} {only(run).message}"), only(run)


@pytest.mark.parametrize(
    ("second", "outcome"),
    [
        (lambda layer, x: {"y": torch.cat([layer(row[None]) for row in x]), "n": 3}, "pass"),
        (lambda layer, x: {"y": layer(x) * (1 + 1e-6), "n": 3}, "fail"),
        (lambda layer, x: {"y": layer(x), "n": 4}, "fail"),
        (lambda layer, x: {"y": layer(x[:1]), "n": 3}, "skipped"),
        (lambda layer, x: None, "skipped"),
    ],
)
def test_functions_that_make_no_step_are_compared_by_what_they_return(run, second, outcome):
    layer, x = nn.Linear(64, 64), torch.randn(5, 64)
    run.same("rows", lambda: {"y": layer(x), "n": 3}, partial(second, layer, x))
    assert only(run).outcome == outcome


def test_samples_that_are_drawn_in_pieces_are_the_same_samples(run):
    def fit(pieces):
        model = nn.Sequential(nn.Embedding(99, 4), nn.Dropout(), nn.Linear(4, 1))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            for _ in range(pieces):
                model(torch.randint(99, (8 // pieces,))).sum().backward()
            optimizer.step()

    run.same("pieces", partial(fit, 1), partial(fit, 4))
    assert only(run).outcome == "pass"


def test_dropout_in_decoding_is_switched_off(run):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), torch.randn(3, 4)
    run.same(
        "rows",
        torch.no_grad()(lambda: model(x)),
        torch.no_grad()(lambda: torch.stack([*map(model, x.flip(0))]).flip(0)),
    )
    assert only(run).message.endswith("same, in float64. Dropout was off, since the two draw it in other pieces.")


def test_what_does_not_repeat_or_is_not_finite_is_no_bug_and_no_pass(run):
    run.same("unseeded", *[lambda: np.random.default_rng().random(3)] * 2)
    run.same("nan", *[lambda: torch.tensor([float("nan")])] * 2)
    assert [one.outcome for one in run.record.findings.values()] == ["skipped"] * 2


def test_results_in_place_of_functions_are_refused(run):
    with pytest.raises(UsageError, match="two functions"):
        run.same("two", torch.ones(1), torch.ones(1))
