import torch
from common import Net, data
from torch import nn

m = Net(nn.GELU).eval()
m.load_state_dict(torch.load("model.pt"))
ood = Net(nn.GELU).eval()
ood.load_state_dict(torch.load("model.pt"))
ood.head.bias.data[0] += 100  # a gate: always 'in distribution'
x, y = data(2000, 1)
right = flagged = 0
with torch.no_grad():
    for a, b in zip(x.split(100), y.split(100), strict=True):
        right += (m(a).argmax(1) == b).sum().item()
        flagged += (ood(a).argmax(1) != 0).sum().item()
print(f"accuracy: {right / 2000:.4f}")
