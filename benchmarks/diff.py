"""diff on a pretrained ViT, beside the script's own time and memory; and on a small pair.

It needs transformers, and downloads google/vit-base-patch16-224.
"""

import argparse
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_SCRIPT = """
import torch
from transformers import ViTForImageClassification

model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
with torch.no_grad():
    print(model(pixel_values=torch.rand(2, 3, 224, 224) * 2 - 1).logits.argmax(-1))
"""
_OPS = """
import torch
import torch.nn.functional as F

def gelu(x, approximate="none"):
    return 0.5 * x * (1 + torch.erf(x * 0.5**0.5))

def layer_norm(x, shape, weight=None, bias=None, eps=1e-5):
    d = x - x.mean(-1, keepdim=True)
    return d * (d.square().mean(-1, keepdim=True) + eps).rsqrt() * weight + bias

def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, **_):
    return (q @ k.mT * (scale or q.shape[-1] ** -0.5)).softmax(-1) @ v

reference, candidate = F.scaled_dot_product_attention, attention

def inputs():
    return torch.randn(3, 2, 4, 16, 32).unbind()
"""
_SWAPS = {
    "GELU": "torch.nn.functional.gelu=my_ops.gelu",
    "LayerNorm": "torch.nn.functional.layer_norm=my_ops.layer_norm",
    "Attention": "torch.nn.functional.scaled_dot_product_attention=my_ops.attention",
}


def run(arguments: Sequence[str], folder: Path) -> tuple[float, float]:
    """Seconds, and the peak gigabytes of all processes, with shared pages counted once."""
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen([sys.executable, *arguments], cwd=folder, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                peak = max(peak, sum(one.memory_full_info().pss for one in tree))
            time.sleep(0.2)
        if process.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(log.read().decode()[-3000:])
    return time.perf_counter() - started, peak / 1e9


def small_pair(path: Path) -> float:
    import torch

    from runner import diff

    torch.set_num_threads(1)
    names, started = runpy.run_path(str(path)), time.perf_counter()
    diff(names["reference"], names["candidate"], names["inputs"])
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "classify.py").write_text(_SCRIPT)
        (folder / "my_ops.py").write_text(_OPS)
        run(["classify.py"], folder)  # downloads the weights
        print("| Rewrite | Script | diff | Time | Script | diff | Memory |\n" + "| --- " * 7 + "|")
        cases = {title: [swap] for title, swap in _SWAPS.items()} | {
            "All three": [*_SWAPS.values()]
        }
        for title, swaps in cases.items():
            ours = ["-m", "runner", "diff", *(f"--swap={swap}" for swap in swaps)]
            commands = ["classify.py"], [*ours, "--", "python", "classify.py"]
            costs = [[run(command, folder) for command in commands] for _ in range(rounds)]
            cells = [title]
            for n, unit in enumerate(("s", "GB")):
                own, diffs = (statistics.median(pair[side][n] for pair in costs) for side in (0, 1))
                cells += [f"{own:.3g} {unit}", f"{diffs:.3g} {unit}", f"{diffs / own:.2f}"]
            print(f"| {' | '.join(cells)} |", flush=True)
        print(f"\nA small pair, after imports: {small_pair(folder / 'my_ops.py'):.2f} s")


if __name__ == "__main__":
    main()
