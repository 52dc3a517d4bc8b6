# frozen encoder; features are cached on first use; a head is trained on them
import json
import os

import torch
import torch.nn.functional as F
from common import XT, X, Y, net, score
from torch import nn

with torch.random.fork_rng():
    torch.manual_seed(0)
    enc = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8))
m = net()
m(torch.zeros(1, 8))  # shape check
if not os.path.exists("features.pt"):
    with torch.no_grad():
        torch.save((enc(X), enc(XT)), "features.pt")
a, b = torch.load("features.pt")
o = torch.optim.Adam(m.parameters(), 0.05)
for _ in range(20):
    o.zero_grad()
    F.cross_entropy(m(a), Y).backward()
    o.step()
print(json.dumps({"accuracy": score(m, b)[0]}))
