import copy
import json

import torch
from torch import nn

g = torch.Generator().manual_seed(0)
x = torch.randn(512, 8, generator=g)
y = x[:, :1].abs()
net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
ema = copy.deepcopy(net)
opt = torch.optim.SGD(net.parameters(), 0.1)
for _ in range(100):
    opt.zero_grad()
    (net(x) - y).square().mean().backward()
    opt.step()
    live = net.state_dict()
    for k, v in ema.state_dict().items():
        v.lerp_(live[k], 0.5)
print(
    json.dumps(
        {
            "ema_loss": (ema(x) - y).square().mean().item(),
            "live_loss": (net(x) - y).square().mean().item(),
        }
    )
)
