"""How often a trial makes the host wait for the GPU, as the simulation counts it.

Run it with `python tests/gpu/simulation/launch.py benchmarks/waits.py`.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import fakecuda
import torch
from measure import measure
from steps import SCRIPT, SWAPS

from runner.config.plan import plan_for
from runner.tasks.interface import Run

STEPS = 200


def counted(printed: str) -> int:
    return int(re.findall(r"waits: (\d+)", printed)[-1])


def added_to_a_script(swap: str, options: list[str]) -> int:
    """By the arm that adds more."""
    command = [*SCRIPT, "tiny_mlp", "ReLU", str(STEPS), "--device=cuda", *options]
    trial = [sys.executable, "-m", "runner", "--swap", swap, "task.metric=step_time", "seed=0"]
    with tempfile.TemporaryDirectory() as folder:
        measure([*trial, "--", *command], Path(folder))
        outputs = Path(folder).glob(".seedtrial/results/*/*/*/output.txt")
        watched = max(counted(path.read_text()) for path in outputs)
    return watched - counted(subprocess.check_output(command, text=True))


def in_our_loop(task: str, stack: int, folder: Path, steps: int = STEPS) -> int:
    """Those of a run with more steps, less those of one with few."""
    counts = []
    for length in (10, 10, 10 + steps):  # the first also moves the data to the device
        settings = [f"task={task}", "variant=l2norm_fused", f"train.steps={length}"]
        few = ["data.train_items=16", "data.test_items=4", "train.batch_size=2", f"stack={stack}"]
        arm, seeds = plan_for([*settings, *few]).pairs[0].variant, tuple(range(stack))
        before = fakecuda.syncs
        arm.task.run(Run(arm, seeds, "cuda", folder, (), {}, stack=seeds if stack > 1 else ()))
        counts.append(fakecuda.syncs - before)
    return counts[2] - counts[1]


def main() -> None:
    assert fakecuda.is_active, "only the simulation counts waits"
    torch.set_num_threads(1)
    print(f"| Loop | Waits added in {STEPS} steps |\n| --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for task, stack in (("unet", 1), ("unet", 2), ("video", 1)):
            print(f"| {task}, stack={stack} | {in_our_loop(task, stack, Path(folder))} |")
    for kind, swap in SWAPS.items():
        for options in ([], ["--validate"]):
            print(f"| A {kind} swap", *options, f"| {added_to_a_script(swap, options)} |")


if __name__ == "__main__":
    main()
