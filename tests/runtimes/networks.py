"""Small networks with their exports, and looking inside those in the test's own process."""

import warnings

import onnx
import torch
from torch import nn

from runner.runtimes.choice import engine_runtime_for
from runner.runtimes.exporting import TorchCall
from runner.runtimes.inside.items import Items
from runner.runtimes.inside.looking import Look
from runner.runtimes.onnx_contents import has_float16
from runner.runtimes.spec import RuntimeSpec


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()

    def forward(self, x):
        return x + self.act(self.norm(self.conv(x)))


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.act = nn.LayerNorm(8), nn.Linear(8, 24), nn.GELU()

    def forward(self, x):
        tokens = x.flatten(2).transpose(1, 2)
        q, k, v = self.qkv(self.norm(tokens))[:, None].chunk(3, -1)
        return self.act(tokens + nn.functional.scaled_dot_product_attention(q, k, v)[:, 0]).mean(1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU6())
        self.blocks, self.mixer = nn.Sequential(Block(), Block(), Block()), Mixer()
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        return self.head(self.mixer(self.blocks(self.stem(x))))


def network():
    """With a batch for it."""
    torch.manual_seed(0)
    model, x = Net(), 4 * torch.randn(16, 3, 6, 6)
    for _ in range(3):
        model(x)
    for weight in (model.mixer.norm.weight, model.mixer.norm.bias):
        weight.data += torch.randn(8) / 4
    return model.eval(), x


def exported(model, x, path, opset=17, **options):
    options = {"dynamic_axes": {"x": {0: "n"}}} | options
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model, (x,), path, input_names=["x"], opset_version=opset, dynamo=False, **options
        )
    return onnx.load(path)


def without_names(file, path):
    for number, node in enumerate(file.graph.node):
        node.name = f"n{number}"
    onnx.save(file, path)


def look(model, x, runtime="onnxruntime", file=None, **settings):
    narrow = str(file).endswith(".onnx") and has_float16(file)
    spec = RuntimeSpec(runtime, file and str(file), has_float16=narrow, **settings)
    call = TorchCall(model, model, (x,), {})
    return Look(Items([call]), [engine_runtime_for(spec).stand_in(call)])
