import sys

import torch

torch.manual_seed(int(sys.argv[1]))
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
inputs = torch.randn(8, 3)
for step in range(12):
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.6f}")
