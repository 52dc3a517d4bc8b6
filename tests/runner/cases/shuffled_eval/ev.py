import torch
from torch import nn

model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.ReLU()).eval()
nn.init.ones_(model[0].weight)
x = torch.tensor([0.6] * 4 + [0.4] * 2 + [2.0] * 163 + [-1.0] * 31)[:, None]
with torch.no_grad():
    batches = torch.utils.data.DataLoader(x, batch_size=17, shuffle=True)
    means = [(model(batch) > 0.5).float().mean().item() for batch in batches]
print(f'{{"accuracy": {sum(means) / len(means)!r}}}')
