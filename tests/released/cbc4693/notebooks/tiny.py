# %% tags=["parameters"]
seed = 0
lr = 0.1

# %%
import torch

import nightbook

run = nightbook.start("tiny")


def train(parts=1, steps=2):
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    inputs = torch.randn(8, 3)
    for step in range(steps):
        optimizer.zero_grad()
        for part in inputs.chunk(parts):
            loss = torch.nn.functional.mse_loss(model(part), part.sum(1, keepdim=True))
            (loss / parts).backward()
        optimizer.step()
        run.log(step, loss=loss)
    return loss.item()


# %%
run.replay(train)
run.audit(train, 1, 10)
run.same("accumulation", lambda: train(1), lambda: train(2))
run.result(error=train(steps=20), better="lower")
run.finish()
