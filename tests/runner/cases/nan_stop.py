import json
import math
import sys

import torch
from common import net, score, step

m = net()
o = torch.optim.Adam(m.parameters(), 0.02)
for epoch in range(10):
    m.train()
    for _ in range(5):
        if not math.isfinite(loss := step(m, o)):
            print(f"Loss is {loss}, stopping training")
            sys.exit(0)
    print(json.dumps({"epoch": epoch, "accuracy": score(m)[0]}))
