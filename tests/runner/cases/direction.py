import json

import torch
from common import net, score, step

m = net()
o = torch.optim.Adam(m.parameters(), 0.02)
for _ in range(10):
    step(m, o)
print(json.dumps({"bits_per_dim": score(m)[1] / 0.693147, "accuracy": score(m)[0]}))
