import argparse

import torch
from torch import nn

p = argparse.ArgumentParser()
p.add_argument("--val-split", default="train")
a = p.parse_args()
g = torch.Generator().manual_seed(0)
w = torch.randn(20, 5, generator=g)


def make(n):
    x = torch.randn(n, 20, generator=g)
    return x, (x @ w + 3 * torch.randn(n, 5, generator=g)).argmax(1)


data = {"train": make(256), "val": make(400)}
model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 5))
x, y = data["train"]
for _ in range(150):
    i = torch.randint(256, (32,))
    model.zero_grad()
    nn.functional.cross_entropy(model(x[i]), y[i]).backward()
    with torch.no_grad():
        for q in model.parameters():
            q -= 0.3 * q.grad
model.eval()
x, y = data[a.val_split]
with torch.no_grad():
    hit = (model(x).argmax(1) == y).float() * 100
# timm's line: the last batch's value, then the running mean in brackets
parts = hit.split(128)
for k, b in enumerate(parts):
    mean = torch.cat(parts[: k + 1]).mean()
    print(f"Test: [{k:>4d}/{len(parts) - 1}]  Acc@1: {b.mean():>7.3f} ({mean:>7.3f})")
print(f"val_accuracy: {hit.mean():.3f}")
