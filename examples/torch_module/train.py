"""Teach the example's network y = x0 + 2 x1 + 3 x2, and save its state_dict beside its model.py."""

import runpy
from pathlib import Path

import torch

folder = Path(__file__).parent / "models/regressor/1"
torch.manual_seed(0)
net = runpy.run_path(str(folder / "model.py"))["Net"]()
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(300):
    x = torch.randn(64, 3)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(net(x), x @ torch.tensor([[1.0], [2.0], [3.0]])).backward()
    optimizer.step()
torch.save(net.state_dict(), folder / "weights.pt")
