"""Writes model.onnx, from its own description of the network. That has a bug."""

import torch
from model import Block
from torch import nn

model = nn.Sequential(nn.Linear(16, 32), *(Block(1e-5) for _ in range(3)), nn.Linear(32, 4)).eval()
model.load_state_dict(torch.load("model.pt"))
torch.onnx.export(
    model, (torch.zeros(2, 16),), "model.onnx", dynamic_shapes=({0: "batch"},), verbose=False
)
