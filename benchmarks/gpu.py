"""Seeds trained one at a time against stacks of them, in one process. Needs no MLflow."""

import argparse
import tempfile
import time
from pathlib import Path

import torch

from runner.analysis.errors import InputError
from runner.config.plan import plan_for
from runner.execution.run_process import keep_freed_memory
from runner.tasks.interface import Run


def train(settings: list[str], stack: int, seeds: int, folder: Path) -> tuple[float, float]:
    """The seconds that the variant's seeds take, and their mean score."""
    arm, scores = plan_for([*settings, f"stack={stack}"]).pairs[0].variant, []
    device = "cpu" if "device=cpu" in settings else "cuda"
    started = time.perf_counter()
    for first in range(0, seeds, stack):
        block = tuple(range(first, min(first + stack, seeds)))
        run = Run(arm, block, device, folder, (), {}, stack=block if stack > 1 else ())
        scores += [outcome.score or 0.0 for outcome in arm.task.run(run)]
    return time.perf_counter() - started, sum(scores) / len(scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="more settings, such as train.steps=100")
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--stacks", type=int, nargs="+", default=[5, 10, 25])
    options = parser.parse_args()
    if "device=cpu" not in options.settings and not torch.cuda.is_available():
        print("Skipped: there is no CUDA device.")
        return
    settings = ["variant=chained_interp", "size=full", *options.settings]
    torch.set_num_threads(1)
    torch.backends.cudnn.deterministic = True
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        train(
            [*settings, "train.steps=2"], 1, 1, Path(folder)
        )  # makes the data, and warms torch up
        print("| stack | Seconds | Speed | Mean score |\n| --- | --- | --- | --- |")
        loop = None
        for stack in (1, *options.stacks):
            try:
                seconds, score = train(settings, stack, options.seeds, Path(folder))
            except (torch.OutOfMemoryError, InputError) as error:
                print(f"| {stack} | {type(error).__name__} | | |")
                continue
            loop = loop or seconds
            print(f"| {stack} | {seconds:.1f} | {loop / seconds:.2f} | {score:.4f} |", flush=True)


if __name__ == "__main__":
    main()
