import json

import torch
import torch.nn.functional as F
from common import X, Y, net, score

m = net()
params = list(m.parameters())
for _ in range(30):
    m.zero_grad()
    F.cross_entropy(m(X), Y).backward()
    with torch.no_grad():
        for p in params:
            if p.grad is not None:
                p -= 0.5 * p.grad
print(json.dumps({"accuracy": score(m)[0]}))
