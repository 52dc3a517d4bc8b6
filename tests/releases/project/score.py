import torch
from net import build, data

torch.manual_seed(3)
model, (x, y) = build().eval(), data(60)
for weight in model.parameters():
    weight.data = torch.randn(weight.shape) / 2
with torch.no_grad():
    predictions = torch.cat([model(batch).argmax(1) for batch in x.split(20)])
print(f"accuracy: {(predictions == y).float().mean():.4f}")
