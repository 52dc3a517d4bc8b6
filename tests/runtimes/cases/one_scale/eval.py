import torch
from model import Finder, data

net = Finder().eval()
net.load_state_dict(torch.load("weights.pt"))
x, y, at = data(500, 1)
with torch.no_grad():
    out = torch.cat([net(b) for b in x.split(100)])
score, kind = out[:, 2:].max(1)
is_near = (out[:, :2] - at).abs().amax(1) < 160
print(f"recall={((score > 0.25) & (kind == y) & is_near).float().mean():.4f}")
