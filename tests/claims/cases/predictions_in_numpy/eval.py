"""Class 0 is 'background', and is dropped in NumPy before the argmax."""

import numpy as np
import torch
from torch import nn

m = nn.Sequential(nn.Linear(3, 3), nn.Hardtanh(-9, 9)).eval()
m[0].weight.data = torch.eye(3)
m[0].bias.data = torch.tensor([8.0, 0, 0])
x = torch.randn(400, 3, generator=torch.Generator().manual_seed(0))
with torch.no_grad():
    out = m(x).numpy()
p = out[:, 1:].argmax(1)
print(f"accuracy: {(p == np.load('y.npy')).mean():.4f}")
