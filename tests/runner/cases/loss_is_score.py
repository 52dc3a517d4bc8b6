import json

import torch
import torch.nn.functional as F


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(8, 3)

    def forward(self, x, y):
        return F.cross_entropy(self.fc(x), y)


g = torch.Generator().manual_seed(0)
x = torch.randn(512, 8, generator=g)
y = (x[:, :3] + torch.randn(512, 3, generator=g)).argmax(1)
net = Net()
for _ in range(20):
    net.zero_grad()
    net(x[:256], y[:256]).backward()
    for p in net.parameters():
        p.data -= 0.3 * p.grad
net.eval()
with torch.no_grad():
    print(
        json.dumps(
            {
                "val_loss": net(x[256:], y[256:]).item(),
                "true_loss": F.cross_entropy(net.fc(x[256:]), y[256:]).item(),
            }
        )
    )
