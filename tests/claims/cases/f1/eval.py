# fixed tiny classifier, imbalanced classes; prints macro-F1 and writes id,pred,label
import sys
from pathlib import Path

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 3)).eval()
g = torch.Generator().manual_seed(1)
x = torch.randn(600, 8, generator=g)
with torch.no_grad():
    a, b = model[0], model[2]
    h = x @ a.weight.T + a.bias
    y = (
        (h * (1 + torch.erf(h / 2**0.5)) / 2) @ b.weight.T
        + b.bias
        + 0.08 * torch.randn(600, 3, generator=g)
    ).argmax(1)
    p = model(x).argmax(1)
f = sum(2 * ((p == c) & (y == c)).sum() / ((p == c).sum() + (y == c).sum()) for c in range(3)) / 3
Path(sys.argv[1]).write_text(
    "id,prediction,label\n"
    + "".join(f"{i},{a},{b}\n" for i, (a, b) in enumerate(zip(p.tolist(), y.tolist(), strict=True)))
)
print(f"macro_f1: {f:.5f} accuracy: {(p == y).float().mean():.5f}")
