"""The time, memory and disk of two runs in lockstep, against the two runs one after the other.

python benchmarks/lockstep_cost.py [--steps 50 200]
"""

import argparse
import os
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from measure import measure

RESNET_18 = """
import sys
import torch
from torch import nn

def conv(a, b, size, stride=1):
    return nn.Sequential(nn.Conv2d(a, b, size, stride, size // 2, bias=False), nn.BatchNorm2d(b))

class Block(nn.Module):
    def __init__(self, a, b):
        super().__init__()
        self.branch = nn.Sequential(conv(a, b, 3, b // a), nn.ReLU(True), conv(b, b, 3))
        self.skip = conv(a, b, 1, 2) if a != b else nn.Identity()
    def forward(self, x):
        return (self.branch(x) + self.skip(x)).relu()

torch.manual_seed(0)
widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
net = nn.Sequential(
    conv(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1), *map(Block, widths, widths[1:]),
    nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000),
)
layout = torch.channels_last if "channels_last" in sys.argv else torch.contiguous_format
optimizer = torch.optim.SGD(net.to(memory_format=layout).parameters(), 0.01, 0.9, weight_decay=1e-4)
for step in range(int(sys.argv[1])):
    x, y = torch.randn(32, 3, 64, 64), torch.randint(1000, (32,))
    nn.functional.cross_entropy(net(x.contiguous(memory_format=layout)), y).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def with_peak_disk(command, folder):
    """Its cost, and the most that the folder held, with the command's temporary files."""
    sizes, ended = [0], threading.Event()

    def watch():
        while not ended.wait(0.5):
            with suppress(OSError):
                sizes.append(sum(p.stat().st_size for p in folder.parent.rglob("*")))

    threading.Thread(target=watch).start()
    try:
        return measure(command, folder), max(sizes) / 1e9
    finally:
        ended.set()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", nargs="+", type=int, default=[50, 200])
    print("| Steps | Two plain runs | `diff` | Ratio | Memory | Disk |")
    for steps in parser.parse_args().steps:
        with tempfile.TemporaryDirectory() as name:
            os.environ["TMPDIR"] = name
            (folder := Path(name, "project")).mkdir()
            (folder / "train.py").write_text(RESNET_18)
            train = [sys.executable, "train.py", str(steps)]
            plain = sum(measure(c, folder).seconds for c in (train, [*train, "channels_last"]))
            diff = [sys.executable, "-m", "runner", "diff", "--steps=all", "--require=rounding"]
            cost, disk = with_peak_disk([*diff, "--extra-args=channels_last", "--", *train], folder)
        print(
            f"| {steps} | {plain:.0f} s | {cost.seconds:.0f} s | {cost.seconds / plain:.2f} "
            f"| {cost.peak_gb:.1f} GB | {disk:.2f} GB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
