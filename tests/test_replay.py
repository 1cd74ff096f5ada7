"""Replay on loops that are not our recipes'."""

import signal
from functools import partial

import numpy as np
import pytest
import torch
import torchvision
from replaying import capture, checked, stored
from torch import nn
from torch.utils.data import DataLoader
from torchvision.transforms import v2


def transformer(warmup=4, accumulate=2, autocast=True, device="cpu", **options):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.Sequential(nn.Embedding(20, 16), nn.TransformerEncoder(layer, 2), nn.Linear(16, 20)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, **options)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / warmup)
    scaler = torch.amp.GradScaler(device)
    for step in range(6):
        words = torch.randint(20, (4, 9)).to(device)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = nn.functional.cross_entropy(model(words[:, :-1]).transpose(1, 2), words[:, 1:])
        scaler.scale(loss / accumulate).backward()
        if step % 2:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            schedule.step()
    with torch.inference_mode():
        model.eval()(words)


def vision(workers=2, flip=0.5, layout=torch.contiguous_format):
    steps = [
        v2.ToImage(),
        v2.RandomResizedCrop(40),
        v2.RandomHorizontalFlip(flip),
        v2.ToDtype(torch.float32, scale=True),
    ]
    images = torchvision.datasets.FakeData(24, (3, 48, 48), 5, v2.Compose(steps))
    model = torchvision.models.mobilenet_v2(num_classes=5, width_mult=0.25).to(memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    for inputs, labels in DataLoader(images, 8, shuffle=True, num_workers=workers):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()


def small(names="ab", before=lambda: None, batch=lambda: torch.randn(8, 4), lr=0.1, steps=2):
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    before()
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch()).square().mean().backward()
        optimizer.step()


def test_a_transformer_with_adamw_warm_up_accumulation_and_autocast():
    baseline = stored(transformer)
    for harmless in ({}, {"autocast": False}, {"fused": True}, {"foreach": True}):
        assert checked(partial(transformer, **harmless), baseline).outcome == "pass"
    assert "step 0, update of 0.weight is 0.1% smaller" in checked(partial(transformer, warmup=4.004), baseline).message
    assert "step 0, loss is 100% larger" in checked(partial(transformer, accumulate=1), baseline).message


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_trace_from_the_cpu_holds_on_the_gpu():
    assert checked(partial(transformer, device="cuda"), stored(transformer)).outcome == "pass"


def test_a_torchvision_model_behind_a_loader_with_workers():
    baseline = stored(vision)
    assert checked(partial(vision, workers=0, layout=torch.channels_last), baseline).outcome == "pass"
    assert "step 0, input to model" in checked(partial(vision, flip=0.0), baseline).message


def test_renamed_layers_are_said_to_be_only_that():
    baseline = stored(small)
    renamed = checked(partial(small, "xy"), baseline)
    assert (renamed.outcome, "only renamed (a.weight is now x.weight)" in renamed.message) == ("pass", True)
    assert "update of x.weight is 1.0% larger" in checked(partial(small, "xy", lr=0.101), baseline).message


def test_one_more_random_number_is_suggested_as_the_cause():
    assert "may be all that this is" in checked(partial(small, before=lambda: torch.rand(1)), stored(small)).message


@pytest.mark.parametrize("steps", [1, 3])
def test_a_shorter_or_longer_trace_fails(steps):
    assert checked(partial(small, steps=steps), stored(small)).outcome == "fail"


def chaotic():
    values = torch.rand(8, 4)
    for _ in range(60):
        values = torch.sin(9 * values)
    return values


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"batch": lambda: torch.from_numpy(np.random.default_rng().normal(size=(8, 4)))}, "Two runs of it differ"),
        ({"batch": lambda: nn.RReLU()(torch.ones(8, 4))}, "cannot serve the random operator aten.rrelu"),
        ({"steps": 0}, "no optimizer step"),
        ({"batch": chaotic}, "Round-off grows so fast"),
        ({"lr": 1e200}, "not finite"),
    ],
)
def test_what_cannot_be_replayed_is_found_when_recording(options, cause):
    trace, problem = capture(lambda: small(**options), calibrate=True)
    assert cause in problem
    assert trace is None or not trace.calibrated


def test_the_callers_state_is_left_as_it_was():
    torch.manual_seed(5)
    before = torch.get_rng_state()
    stored(small)
    with pytest.raises(KeyboardInterrupt):
        capture(lambda: small(before=partial(signal.raise_signal, signal.SIGINT)))
    assert torch.equal(torch.get_rng_state(), before)
    assert (torch.get_default_dtype(), torch.ones(1).float().dtype) == (torch.float32, torch.float32)
    assert not nn.modules.module._global_forward_hooks


def test_an_unreplayable_recipe_is_not_recorded(project):
    project.recipe("toy", "import torch\nrun.replay(lambda: torch.nn.Linear(2, 2)(torch.ones(2)))")
    assert "no optimizer step" in project("record", "--checks", "replay", code=3)
    assert not list(project.root.glob("baselines/toy/quick/*"))
