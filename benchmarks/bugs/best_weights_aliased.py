"""The best epoch's state dict shares memory with the live model, so restoring it gives the last epoch's weights.
Report: jrzaurin/pytorch-widedeep#175, pytorch/tutorials#188.
"""

import copy

import torch
from _toys import adam, blobs, evaluate, fit, held_out, loader, mlp


def train(bug: bool) -> object:
    torch.manual_seed(0)
    model = mlp()
    optimizer = adam(model, lr=3e-2)
    batches = loader(*blobs())
    best_loss, best_state = float("inf"), {}
    for _ in range(7):
        fit(model, optimizer, batches, epochs=1)
        loss = evaluate(model, *held_out())
        if loss < best_loss:
            best_loss = loss
            best_state = model.state_dict() if bug else copy.deepcopy(model.state_dict())
    model.load_state_dict(best_state)
    return model, best_loss, evaluate(model, *held_out())
