"""A user's script that times the training step of a ResNet-18, with the activation it is given."""

import statistics
import sys
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.execution.run_process import keep_freed_memory

ACTIVATION = getattr(F, sys.argv[1])


def convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.one = convolution(inputs, outputs, 3, stride)
        self.two = convolution(outputs, outputs, 3, 1)
        self.skip = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return ACTIVATION(self.two(ACTIVATION(self.one(x))) + self.skip(x))


def main() -> None:
    keep_freed_memory()  # as a run does, so that the swap alone is measured
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = convolution(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    model = nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    images, labels, times = torch.randn(8, 3, 64, 64), torch.randint(1000, (8,)), []
    for _ in range(40):
        began = time.perf_counter()
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        times.append(time.perf_counter() - began)
    print(f"step_time: {statistics.median(times[5:]):.6f}")


if __name__ == "__main__":
    main()
