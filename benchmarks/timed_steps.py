"""A user's script that times its own steps, and on the simulated GPU counts their waits."""

import argparse
import copy
import itertools
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.execution.run_process import keep_freed_memory

Activation = Callable[[], nn.Module]
_FIRST_STEPS = 10


def convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, activation: Activation) -> None:
        super().__init__()
        stride, self.activation = outputs // inputs, activation()
        self.one = convolution(inputs, outputs, 3, stride)
        self.two = convolution(outputs, outputs, 3, 1)
        self.skip = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.two(self.activation(self.one(x))) + self.skip(x))


def resnet18(width: int, classes: int, activation: Activation) -> nn.Module:
    widths = [width * times for times in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    stem = convolution(3, width, 7, 2), nn.MaxPool2d(3, 2, 1)
    blocks = (Block(*pair, activation) for pair in itertools.pairwise(widths))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes)
    return nn.Sequential(*stem, *blocks, *head)


def model_and_inputs(name: str, activation: Activation) -> tuple[nn.Module, Tensor]:
    if name == "resnet":
        return resnet18(64, 1000, activation), torch.randn(8, 3, 64, 64)
    if name == "tiny_resnet":
        return resnet18(1, 2, activation), torch.randn(2, 3, 8, 8)
    layers = nn.Linear(8, 8), activation(), nn.Linear(8, 8), activation(), nn.Linear(8, 2)
    return nn.Sequential(*layers), torch.randn(4, 8)


def waits() -> int:
    return getattr(sys.modules.get("fakecuda"), "syncs", 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["resnet", "tiny_resnet", "tiny_mlp"])
    parser.add_argument("activation", help="a class of torch.nn")
    parser.add_argument("steps", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--validate", action="store_true", help="a copy, after every tenth step")
    options = parser.parse_args()
    keep_freed_memory()  # as a run does, so that the swap alone is measured
    model, inputs = model_and_inputs(options.model, getattr(nn, options.activation))
    model, inputs = model.to(options.device), inputs.to(options.device)
    labels = torch.randint(2, (len(inputs),), device=options.device)
    optimizer, times, counts = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), [], []
    for step in range(_FIRST_STEPS + options.steps):
        counts.append(waits())
        began = time.perf_counter()
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        times.append(time.perf_counter() - began)
        if options.validate and step % 10 == 9:
            with torch.no_grad():
                copy.deepcopy(model).eval()(inputs)
    print(f"waits: {waits() - counts[_FIRST_STEPS]}")
    print(f"step_time: {statistics.median(times[_FIRST_STEPS:]):.8f}")


if __name__ == "__main__":
    main()
