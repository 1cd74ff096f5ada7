"""The checkpoint holds no optimizer state, so a resumed run starts Adam's moments from zero.
Report: EvolvingLMMs-Lab/OneVision-Encoder#65.
"""

import io
from typing import Any

import torch
from _toys import EPOCHS, adam, blobs, fit, loader, mlp


def train(bug: bool, resume_at: int | None = 3) -> object:
    torch.manual_seed(0)
    model = mlp()
    optimizer = adam(model)
    for epoch in range(EPOCHS):
        if epoch == resume_at:
            state = {"model": model.state_dict()}
            if not bug:
                state["optimizer"] = optimizer.state_dict()
            file = io.BytesIO()
            torch.save(state, file)

            file.seek(0)
            state = torch.load(file)
            model = mlp()
            optimizer = adam(model)
            model.load_state_dict(state["model"])
            if "optimizer" in state:
                optimizer.load_state_dict(state["optimizer"])
        fit(model, optimizer, loader(*blobs(), seed=epoch), epochs=1)
    return model


def check(run: Any, bug: bool) -> None:
    run.same("resuming", lambda: train(bug, resume_at=None), lambda: train(bug, resume_at=3))
