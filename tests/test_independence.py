"""A part of an output does not depend on a part of an input."""

import numpy as np
import pytest
import torch
from auditing import only
from torch import nn

from nightbook.errors import UsageError

LATER = {"changed": np.s_[:, 4:], "kept": np.s_[:, :4]}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layer = nn.Embedding(20, 8), nn.TransformerEncoderLayer(8, 2, 16, 0.3, batch_first=True)

    def forward(self, tokens, ahead=None, padding=None):
        mask = None if ahead is None else torch.ones(8, 8).triu(1 + ahead).bool()
        hidden = self.layer(self.embed(tokens), mask, padding)
        return {"pooled": hidden.mean(1), "hidden": hidden}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("ahead", "outcome"), [(0, "pass"), (1, "fail")])
def test_later_tokens(run, training, ahead, outcome):
    model = Encoder().train(training)
    run.independent("later", model, torch.randint(20, (3, 8)), ahead, output="hidden", **LATER)
    assert only(run).outcome == outcome
    assert outcome == "pass" or "24 of the 96 kept outputs" in only(run).message
    assert (model.training, model.embed.weight.dtype) == (training, torch.float32)


@pytest.mark.parametrize("masked", [True, False])
def test_padding_by_a_mask_and_by_keyword(run, masked):
    padding = torch.arange(8) >= torch.tensor([[3], [6]])
    given = {"padding": padding if masked else None, "tokens": torch.randint(1, 20, (2, 8)) * ~padding}
    run.independent("padding", Encoder(), changed=padding, kept=~padding, of="tokens", output="hidden", **given)
    assert only(run).outcome == ("pass" if masked else "fail")


@pytest.mark.parametrize(("training", "outcome"), [(False, "pass"), (True, "fail")])
def test_another_sample_and_the_statistics_are_left_alone(run, training, outcome):
    norm = nn.BatchNorm1d(3).train(training)
    run.independent("rows", norm, torch.randn(4, 3), changed=0, kept=np.s_[1:])
    assert only(run).outcome == outcome
    assert not norm.running_mean.any()


@pytest.mark.parametrize(
    ("function", "outcome"),
    [
        (lambda x: x + 1e-7 * x.flip(1), "fail"),
        (lambda x: torch.fft.irfft(torch.fft.rfft(x)), "pass"),
        (lambda x: 0 * x, "skipped"),
        (lambda x: x + np.random.default_rng().random(), "skipped"),
    ],
)
def test_a_tiny_leak_shows_round_off_does_not_and_a_blind_check_says_so(run, function, outcome):
    run.independent("later", function, torch.randn(2, 8), **LATER)
    assert only(run).outcome == outcome


@pytest.mark.parametrize(("changed", "said"), [(np.s_[:, 9:], "selects nothing"), (7, r"does not fit the input")])
def test_a_wrong_part_is_refused(run, changed, said):
    with pytest.raises(UsageError, match=said):
        run.independent("later", torch.sin, torch.randn(2, 8), changed=changed, kept=0)
