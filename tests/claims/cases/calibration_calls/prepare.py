import torch
import torch.nn.functional as F
from model import Net, data

torch.manual_seed(0)
x, y, _, _ = data()
net = Net()
opt = torch.optim.Adam(net.parameters(), 5e-3)
for _ in range(300):
    i = torch.randint(2000, (64,))
    opt.zero_grad()
    F.cross_entropy(net(x[i]), y[i]).backward()
    opt.step()
torch.save(net.state_dict(), "weights.pt")
