import argparse

import torch
from model import Net, data
from torch.ao import quantization as q

p = argparse.ArgumentParser()
p.add_argument("--int8", action="store_true")
p.add_argument("--calib", type=int, default=2000)
args = p.parse_args()
x, _, vx, vy = data()
net = Net().eval()
net.load_state_dict(torch.load("weights.pt"))
with torch.no_grad():
    if args.int8:
        net.qconfig = q.default_qconfig
        net = q.prepare(net)
        for b in x[: args.calib].split(100):
            net(b)
        net = q.convert(net)
    guess = torch.cat([net(b).argmax(1) for b in vx.split(100)])
print(f"accuracy={(guess == vy).float().mean():.4f}")
