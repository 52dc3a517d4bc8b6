"""A fixed classifier with its test set, as a user's evaluation would have them."""

F = "torch.nn.functional"
MODEL = """
import json, sys
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

def data(count=600):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, 8, generator=generator)
    with torch.no_grad():
        scores = net()(x)
    noise = 0.3 * scores.std() * torch.randn(scores.shape, generator=generator)
    return x, (scores + noise).argmax(1)

def net(kind=nn.Sequential):
    model = kind(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.5), nn.Linear(16, 16), nn.GELU(),
                 nn.Linear(16, 3))
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data = torch.randn(weight.shape, generator=generator) / 3
        weight.data -= weight.data.mean(-1, True) if weight.ndim == 2 else weight.data
    return model.eval()
"""
SCRIPT = """
from fixed import *
model, (x, y) = net(), torch.load("data.pt")
right = []
with torch.no_grad():
    for batch, labels in DataLoader(TensorDataset(x, y), 50):
        right += (model(batch).argmax(1) == labels).tolist()
print(f"accuracy: {sum(right) / len(right):.5f}")
"""
OPS = """
import torch
import torch.nn.functional as F

def tanh(x, **_):
    return F.gelu(x, approximate="tanh")

def relu(x, **_):
    return x.relu()

def nan(x, **_):
    return x.sqrt()

def same(x, **_):
    return F.gelu(x)
"""
CLOSE, FAR = f"--swap={F}.gelu=ops.tanh", f"--swap={F}.gelu=ops.relu"


def set_up(project, script=SCRIPT):
    """Returns the logits without a rewrite and under `FAR`, and the labels."""
    import torch

    names = {}
    exec(MODEL, names)
    x, y = names["data"]()
    torch.save((x, y), project.folder / "data.pt")
    project.write("fixed.py", MODEL), project.write("ops.py", OPS), project.write("ev.py", script)
    model = names["net"]()
    with torch.no_grad():
        old = model(x)
        model[1] = model[4] = torch.nn.ReLU()
        return old, model(x), y


def evaluate(project, *settings, status=0, command=("python", "ev.py")):
    ended = project.run(
        "evaluate", "out=out", "threads=1", *settings, *(["--", *command] if command else [])
    )
    assert status is None or ended.status == status, ended.out + ended.err
    return ended
