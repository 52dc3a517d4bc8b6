"""Writes model.pt, in a few seconds."""

import torch
from model import build, data

torch.manual_seed(0)
model = build()
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
for step in range(400):
    x, y = data(256, seed=1 + step)
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
torch.save(model.state_dict(), "model.pt")
