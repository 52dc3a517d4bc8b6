import torch
from torch import nn
from torch.ao.quantization import DeQuantStub, QuantStub


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = QuantStub(), DeQuantStub()
        self.layers = nn.Sequential(
            nn.Linear(16, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 5)
        )

    def forward(self, x):
        return self.leave(self.layers(self.enter(x)))


def data():
    g = torch.Generator().manual_seed(1)
    x = torch.randn(3000, 16, generator=g)
    y = (x @ torch.randn(16, 5, generator=g)).argmax(1)
    x[[700, 1500]] *= 40
    return x[:2000], y[:2000], x[2000:], y[2000:]
