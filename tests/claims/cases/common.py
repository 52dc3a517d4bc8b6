import torch
from torch import nn


def data(n, seed):
    x = torch.randn(n, 8, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, :3] * x[:, 3:6]).argmax(1)


class Net(nn.Module):
    def __init__(self, act=nn.ReLU):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 32), act(), nn.Linear(32, 32), act())
        self.head = nn.Linear(32, 3)

    def forward(self, x):
        return self.head(self.encoder(x))


def fit(model, steps=100, lr=0.5):
    for _ in range(steps):
        x = torch.randn(128, 8)
        y = (x[:, :3] * x[:, 3:6]).argmax(1)
        model.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        for p in model.parameters():
            p.data -= lr * p.grad


def accuracy(model):
    x, y = data(2000, 1)
    with torch.no_grad():
        return (model.eval()(x).argmax(1) == y).float().mean().item()
