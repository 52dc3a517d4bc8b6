import sys

import net
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(int(sys.argv[1]))
m = nn.Sequential(nn.Linear(2, 32), net.ACT(), nn.Linear(32, 2))
opt = torch.optim.SGD(m.parameters(), 0.5)


def data(n, g=None):
    x = torch.randn(n, 2, generator=g)
    return x, (x[:, 0] * x[:, 1] > 0).long()


for _ in range(60):
    x, y = data(64)
    opt.zero_grad()
    F.cross_entropy(m(x), y, label_smoothing=1e-4).backward()
    opt.step()
x, y = data(2000, torch.Generator().manual_seed(1))
with torch.no_grad():
    print(net.__file__, net.ACT.__name__)
    print("accuracy:", (m.eval()(x).argmax(1) == y).float().mean().item())
