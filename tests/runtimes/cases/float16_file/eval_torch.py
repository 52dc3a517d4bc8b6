import numpy as np
import torch
from model import Net

net = Net().eval()
net.load_state_dict(torch.load("weights.pt"))
test = np.load("test.npz")
with torch.no_grad():
    guess = torch.cat([net(b).argmax(1) for b in torch.from_numpy(test["x"]).split(100)])
print(f"accuracy={(guess.numpy() == test['y']).mean():.4f}")
