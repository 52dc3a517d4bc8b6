import torch
import torch.nn.functional as F


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.c = torch.nn.Conv2d(1, 2, 1)

    def forward(self, x):
        return F.max_pool2d(self.c(x), 2)


print(f"score: {Net()(torch.randn(2, 1, 4, 4)).mean().item():f}")
