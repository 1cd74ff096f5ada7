"""A checkpoint's keys carry a wrapper's prefix and strict=False skips them all, so fine-tuning starts from random
weights.
Report: pytorch/examples#1029.
"""

import torch
from _toys import adam, blobs, fit, loader, mlp
from torch import Tensor, nn


def pretrained() -> dict[str, Tensor]:
    wrapper = nn.ModuleDict({"model": mlp()})
    fit(wrapper["model"], adam(wrapper), loader(*blobs(seed=4)), epochs=3)
    return wrapper.state_dict()


def train(bug: bool) -> object:
    torch.manual_seed(0)
    state = pretrained()
    if not bug:
        state = {key.removeprefix("model."): value for key, value in state.items()}
    model = mlp()
    model.load_state_dict(state, strict=False)
    return fit(model, adam(model, lr=2e-3), loader(*blobs()), epochs=3)
