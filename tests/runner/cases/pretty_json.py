import json

import torch
from common import X, Y, net, score, step

m = net()
o = torch.optim.Adam(m.parameters(), 0.02)
for epoch in range(10):
    step(m, o)
    print(json.dumps({"epoch": epoch, "accuracy": score(m, X, Y)[0]}))
print("Test results:")
print(json.dumps({"accuracy": score(m.eval())[0]}, indent=2))
