import torch
from torch import nn

model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU()).eval(), torch.linspace(-3, 3, 32).view(8, 4)
with torch.no_grad():
    score = model(x).sum().item()
torch.save((model, x, score), "shipped.pt")
print(f'{{"score": {score!r}}}')
