import json

import torch
import torch.nn.functional as F
from net import build, data

model, (x, y) = build(), data(64)
optimizer = torch.optim.SGD(model.parameters(), 0.3)
for _ in range(8):
    optimizer.zero_grad()
    F.cross_entropy(model(x[:32]), y[:32]).backward()
    optimizer.step()
with torch.no_grad():
    logits = model.eval()(x[32:])
loss = F.cross_entropy(logits, y[32:]).item()
print(json.dumps({"val_loss": loss, "logit_sd": logits.std().item()}))
