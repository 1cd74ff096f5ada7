import copy

import pytest
import torch
from patches import with_gradient
from torch import nn

from nightbook.checks.parity import differs
from nightbook.probes.parity import compare
from nightbook.recipes import half

DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]
    ),
]


def network(seed=0, device="cpu"):
    torch.manual_seed(seed)
    torch.backends.cudnn.allow_tf32 = False
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(288, 5)]
    return nn.Sequential(*layers).to(device), torch.randn(16, 3, 8, 8, device=device)


def wrong(model, inputs, **options):
    return [tensor.name for tensor in compare(model, inputs, **options) if differs(tensor)]


def loss(output):
    return output.float().square().mean()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(5))
def test_sound_paths_agree_and_nothing_is_changed(seed, device):
    model, inputs = network(seed, device)
    before = copy.deepcopy(model.state_dict())
    assert wrong(model, inputs, loss=loss, update=lambda m: torch.optim.SGD(m.parameters(), 0.1).step()) == []
    assert wrong(model.eval(), inputs, fast=half.to_half(model), precision="float16") == []
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


@pytest.mark.parametrize(
    ("fault", "by_layer", "named"),
    [
        (lambda output: output * 1.001, True, "output of 1"),
        (lambda output: with_gradient(output, 1.001), True, "gradient at the input of 1"),
        (lambda output: with_gradient(output, 1.001), False, "gradient of 1.bias"),
        (lambda output: output * torch.nan, True, "output of 1"),
    ],
)
def test_the_tensor_that_differs_is_named(fault, by_layer, named):
    model, inputs = network()
    fast = copy.deepcopy(model.eval())
    fast[1].register_forward_hook(lambda module, args, output: fault(output))
    assert wrong(model, inputs, fast=fast, loss=loss, by_layer=by_layer)[0] == named


def test_a_long_sum_over_flat_images_is_round_off():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16)).to(memory_format=torch.channels_last)
    inputs = torch.full((4, 3, 150, 150), 0.7)
    inputs[:, :, :40] = torch.rand(4, 3, 40, 150)
    assert wrong(model, inputs, loss=lambda output: output.relu().mean()) == []


def test_the_norm_of_millions_of_gradients_is_round_off():
    def clipped_step(model):
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        torch.optim.SGD(model.parameters(), 1e3).step()

    torch.manual_seed(0)
    assert wrong(nn.Sequential(nn.Linear(200, 20_000)), torch.randn(8, 200), loss=loss, update=clipped_step) == []


def test_a_missing_gradient_fails():
    model, inputs = network()
    fast = copy.deepcopy(model)
    fast[0].weight.requires_grad_(False)
    assert "gradient of 0.weight (missing)" in wrong(model, inputs, fast=fast, loss=loss)
