"""What a script that prints 200 MB costs, and `blame` on a model of 5,000 modules."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TRAIN = """
import sys, torch
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
model(torch.randn(8, 4)).sum().backward()
lines = "".join(f"step {n} train loss: 0.{n:05} lr: 0.001 {'.' * 63}\\n" for n in range(10_000))
for _ in range(int(sys.argv[1])):
    sys.stdout.write(lines)
print("val loss:", model(torch.randn(8, 4)).sum().item())
"""
DEEP = """
import torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), *(nn.Hardtanh(-9 - (n == 3210), 9) for n in range(5000)))
with torch.no_grad():
    model.eval()(torch.randn(32, 4)).argmax(1)
"""
OPS = "def clamp(x, low, high, *_, **__):\n    return x.clamp(low, high) * (1 + (low == -10))\n"
DRIVER = (
    "import atexit, resource, runpy, sys\n"
    "atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))\n"
    "runpy.run_module('runner', run_name='__main__')"
)


def measured(folder: str, *arguments: str) -> tuple[float, float, str]:
    """The command's seconds, its driver's peak megabytes, and its answer."""
    began = time.monotonic()
    command = [sys.executable, "-c", DRIVER, *arguments]
    out = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    answer, _, peak = out.rstrip().rpartition("\n")
    return time.monotonic() - began, int(peak) / 1024, answer


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (("train", TRAIN), ("deep", DEEP), ("ops", OPS)):
            Path(folder, f"{name}.py").write_text(text)
        trial = "--swap=torch.nn.ReLU=torch.nn.SiLU", "task.metric=val_loss", "seed=0,1"
        _, quiet, loud = (
            measured(folder, *trial, "--", "python", "train.py", size) for size in ("0", "0", "200")
        )
        each, times = (loud[0] - quiet[0]) / 4, loud[0] / quiet[0]
        print(f"200 MB a run: {each:.1f} s more a run, and {times:.2f} times a quiet trial")
        print(f"The driver's peak: {loud[1]:.0f} MB against {quiet[1]:.0f} MB")
        swap = "--swap=torch.nn.functional.hardtanh=ops.clamp"
        seconds, _, answer = measured(folder, "blame", "--json", swap, "--", "python", "deep.py")
        print(f"blame on 5,000 modules: {seconds:.0f} s. {json.loads(answer)['finding']}")


if __name__ == "__main__":
    main()
