# keep the best checkpoint by validation loss; test it at the end
import json
import sys

import torch
from common import net, score, step

m = net()
o = torch.optim.Adam(m.parameters(), 0.02)
best = float("inf")
ckpt = f"best_seed{sys.argv[1]}.pt"
for epoch in range(10):
    step(m, o)
    loss = score(m)[1]
    print(f"epoch {epoch} val_loss {loss:.4f}")
    if loss < best:
        best = loss
        torch.save(m.state_dict(), ckpt)
m.load_state_dict(torch.load(ckpt))
print(json.dumps({"accuracy": score(m)[0]}))
