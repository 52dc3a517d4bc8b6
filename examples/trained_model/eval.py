"""An ordinary evaluation. It knows nothing of seedtrial."""

import torch
from model import build, data

model = build().eval()
model.load_state_dict(torch.load("model.pt"))
x, y = data(2000, seed=0)
with torch.no_grad():
    predictions = torch.cat([model(batch).argmax(1) for batch in x.split(50)])
print(f"accuracy: {(predictions == y).float().mean():.4f}")
