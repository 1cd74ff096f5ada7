"""Results decide a replay, layers locate, and a hint says what the traces show."""

import copy
from functools import cache, partial

import pytest
import torch
from replaying import checked, stored
from torch import nn
from torch.nn import functional as F

from nightbook.checks.traces import pairing
from nightbook.store.trace import Section, Trace


class Model(nn.Module):
    def __init__(self, edit):
        super().__init__()
        self.edit, self.qkv, self.out = edit, nn.Linear(8, 24), nn.Linear(8, 5)
        self.drop, self.act = nn.Dropout(0.3 if edit == "dropout" else 0.2), nn.Tanh()
        if edit == "manual attention":
            self.register_buffer("mask", torch.ones(6, 6).triu(1).bool())

    def forward(self, x, gain=None):
        q, k, v = self.qkv(x).chunk(3, -1)
        if self.edit == "manual attention":
            mixed = (q @ k.mT / 8**0.5).masked_fill(self.mask, -torch.inf).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.edit != "no mask")
        hidden = self.drop(mixed)
        logits = self.out(hidden if self.edit == "no activation" else self.act(hidden)) * gain
        logits = logits + (self.edit == "shifted logits" and self.training)
        extra = 2 if self.edit == "second output" and not self.training else 1
        return {"logits": logits, "hidden": hidden * extra, "cache": object() if self.edit == "cache" else (k, v)}


def train(edit=""):
    model = Model(edit)
    average, shadows = copy.deepcopy(model), [weight.detach().clone() for weight in model.parameters()]
    held = [*model.parameters()][: 3 if edit == "not held" else None]
    groups = [{"params": held[:1], "weight_decay": 0.2 if edit == "decay" else 0.1}, {"params": held[1:]}]
    optimizer = torch.optim.AdamW(groups, lr=0.00101 if edit == "lr" else 0.001)
    scaler = torch.amp.GradScaler("cpu", enabled=edit != "no scaler")
    model.qkv.bias.requires_grad_(edit != "frozen")
    for step in range(3):
        model.train(edit != "no train()" or not step)
        x, labels, gain = torch.randn(4, 6, 8), torch.randint(5, (24,)), torch.tensor(2.0 if edit == "gain" else 1.5)
        logits = (model(x=x, gain=gain) if edit == "keywords" else model(x, gain=gain))["logits"].flatten(0, 1)
        loss = F.cross_entropy(logits, labels.roll(int(edit == "labels")), label_smoothing=0.1 * (edit == "smooth"))
        scaler.scale(loss).backward()
        if edit != "clip before unscale":
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        if edit != "no zero_grad":
            model.zero_grad(set_to_none=edit != "zeroed in place")
        for mine, shadow, weight in zip(average.parameters(), shadows, model.parameters(), strict=True):
            mine.data.lerp_(weight.data, 0.5 if edit == "average" else 0.1)
            shadow.lerp_(weight.data, 0.5 if edit == "shadows" else 0.1)
        if edit == "clamped":
            model.out.weight.data.clamp_(-0.1, 0.1)
        model.train(edit == "no eval()")
        with torch.no_grad():
            for _ in range({"one more evaluation": 3, "no evaluation": 0}.get(edit, 2)):
                model(torch.randn(4, 6, 8) * (2 if edit == "evaluation data" else 1), gain=gain)


@cache
def baseline():
    return stored(train)


@pytest.mark.parametrize(
    ("edit", "note"),
    [
        ("manual attention", ""),
        ("cache", "Only one trace has"),
        ("one more evaluation", "Only one trace has the evaluation"),
        ("shifted logits", "The forward output of model[logits] differs, which changes no result"),
        ("no scaler", ""),
        ("zeroed in place", ""),
        ("keywords", ""),
    ],
)
def test_an_edit_that_changes_no_result_passes(edit, note):
    found = checked(partial(train, edit), baseline())
    assert (found.outcome, note in found.message) == ("pass", True), found.message


@pytest.mark.parametrize(
    ("edit", "place", "hint"),
    [
        ("gain", "step 0, input gain to model", "look at the data"),
        ("no mask", "step 0, forward input of drop", "the code between qkv and it"),
        ("no activation", "step 0, forward output of out", "act runs in the baseline, but not in this run"),
        ("dropout", "step 0, forward output of drop", "is Dropout(p=0.3, inplace=False), and was Dropout(p=0.2"),
        ("no train()", "step 1, forward output of drop", "The mode of model is eval, and was train"),
        ("labels", "step 0, target of cross_entropy", "how the targets are made"),
        ("smooth", "step 0, loss", "label_smoothing of cross_entropy is 0.1, and was 0"),
        ("frozen", "step 0, gradient of qkv.bias", "In this run the backward pass does not reach it"),
        ("no zero_grad", "step 1, gradient of out.weight", "left from the last step is 4, and was 0"),
        ("clip before unscale", "step 0, clipping", "The factor between the backward pass and the step is"),
        ("not held", "step 0, ", "optimizer"),
        ("lr", "step 0, update of qkv.weight", "lr is 0.00101, and was 0.001"),
        ("decay", "step 0, update of qkv.weight", "weight_decay is 0.2, and was 0.1"),
        ("average", "step 0, state of Model.qkv", "averages"),
        ("shadows", "step 0, state of a copy of qkv.weight", "averages"),
        ("clamped", "step 0, state of out", "clamps"),
        ("no eval()", "step 1, evaluation output of drop", "The mode of model is train, and was eval"),
        ("second output", "step 1, evaluation output of model[hidden]", "its own code"),
        ("evaluation data", "step 1, evaluation input to model", "the data that is evaluated"),
        ("no evaluation", "step 1, evaluation output of model[logits]", "when, and on what, the model is evaluated"),
    ],
)
def test_a_fault_is_placed_and_its_hint_is_the_cause(edit, place, hint):
    found = checked(partial(train, edit), baseline())
    assert (found.outcome, found.message.startswith(place), hint in found.message) == ("fail", True, True), (
        found.message
    )


def test_a_trace_of_the_first_method_still_gates_by_that_method():
    old = stored(train, method=1)
    assert (old.trace.method, checked(train, old).outcome) == (1, "pass")
    assert checked(partial(train, "shifted logits"), old).outcome == "pass"
    assert "update of qkv.weight is 1.0% larger" in checked(partial(train, "lr"), old).message
    assert "evaluation output of drop" in checked(partial(train, "no eval()"), old).message


def test_a_generators_fault_is_not_taken_for_the_data_that_it_makes():
    def gan(activation=nn.Tanh, freeze=False):
        judge, maker = nn.Linear(4, 1), nn.Sequential(nn.Linear(2, 4), activation())
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (judge, maker)]
        for _ in range(2):
            judge.requires_grad_().zero_grad()
            real, fake = judge(torch.randn(8, 4)), maker(torch.randn(8, 2))
            (judge(fake.detach()) - real).sigmoid().mean().backward()
            optimizers[0].step()
            maker.zero_grad()
            judge.requires_grad_(not freeze)(fake).sigmoid().mean().neg().backward()
            optimizers[1].step()

    both = stored(gan)
    assert "step 0, forward output of Sequential.1" in checked(partial(gan, nn.Sigmoid), both).message
    assert checked(partial(gan, freeze=True), both).outcome == "pass"


def test_renamed_and_changed_layers_are_paired_without_trying_each_against_each(monkeypatch):
    def trace(name, factor):
        entries = {f"{name}.{n}": (factor * (1 + n), factor * n, 1e-9) for n in range(2000)}
        return Trace(method=2, draws=0, sections=[Section(step=0, phase="update", entries=entries)])

    tries, ratio = [], pairing.ratio
    monkeypatch.setattr(pairing, "ratio", lambda *entries: tries.append(1) or ratio(*entries))
    found = pairing.pairs(trace("body", 1.0), trace("trunk", 1.0001))
    assert [pair.renamed_to for pair in found] == [f"trunk.{n}" for n in range(2000)]
    assert len(tries) < 10_000


def test_a_near_tie_in_maximum_has_one_gradient():
    def step():
        weight = nn.Parameter(torch.tensor([1.0]))
        optimizer = torch.optim.SGD([weight], lr=1)
        torch.maximum(weight * 0.3, weight * 0.1 * 3).sum().backward()
        optimizer.step()

    assert stored(step).trace.section(0, "update").entries["parameter"][0] == pytest.approx(0.3)


def with_statistics(edit=""):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 4, bias=False))
    model[0].weight = model[0].weight if edit == "untied" else model[2].weight
    average, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        for mine, theirs in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
            mine.copy_(mine + (theirs - mine) * (0.5 if edit == "average" else 0.1))
        with torch.set_grad_enabled(edit != "samples under no_grad"):
            model(torch.ones(8, 4).cumsum(0))


@pytest.mark.parametrize(
    ("edit", "said"),
    [("samples under no_grad", "match the stored"), ("average", "averages"), ("untied", "initialisation of 0.weight")],
)
def test_running_statistics_and_ties_do_not_mislead(edit, said):
    assert said in checked(partial(with_statistics, edit), stored(with_statistics)).message
