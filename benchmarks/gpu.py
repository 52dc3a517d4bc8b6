"""Seeds trained one at a time against stacks of them, in one process. Needs no MLflow."""

import argparse
import tempfile
import time
from pathlib import Path

import torch

from runner.analysis.errors import InputError
from runner.cli.inspecting import plan_for
from runner.worker.context import Context
from runner.worker.orders import KeyedArm, Training
from runner.worker.runs import outcomes
from runner.worker.warm import WarmWorker


def train(settings: list[str], stack: int, seeds: int, worker: WarmWorker) -> tuple[float, float]:
    """The seconds that the variant's seeds take, and their mean score."""
    arm = plan_for([*settings, f"stack={stack}"]).pairs[0].variant
    keyed, scores = KeyedArm(arm, worker.identify(arm)), []
    started = time.perf_counter()
    for first in range(0, seeds, stack):
        block = tuple(range(first, min(first + stack, seeds)))
        order = Training(keyed, block, block if stack > 1 else ())
        scores += [outcome.score or 0.0 for _, _, outcome in outcomes(order, worker)]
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
    with tempfile.TemporaryDirectory() as folder:
        worker = WarmWorker(Context.here(Path(folder), "benchmark"))
        train([*settings, "train.steps=2"], 1, 1, worker)  # makes the data, and warms torch up
        print("| stack | Seconds | Speed | Mean score |\n| --- | --- | --- | --- |")
        loop = None
        for stack in (1, *options.stacks):
            try:
                seconds, score = train(settings, stack, options.seeds, worker)
            except (torch.OutOfMemoryError, InputError) as error:
                print(f"| {stack} | {type(error).__name__} | | |")
                continue
            loop = loop or seconds
            print(f"| {stack} | {seconds:.1f} | {loop / seconds:.2f} | {score:.4f} |", flush=True)


if __name__ == "__main__":
    main()
