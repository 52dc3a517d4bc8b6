"""A training step under a swap, against the same step with its source edited."""

import argparse
import csv
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import measure

SCRIPT = [sys.executable, str(Path(__file__).absolute().parent / "timed_steps.py")]
STEPS = {"resnet": 30, "tiny_resnet": 300, "tiny_mlp": 5000}
SWAPS = {
    "module": "torch.nn.ReLU=torch.nn.SiLU",
    "function": "torch.nn.functional.relu=torch.nn.functional.silu",
}


def edited(model: str) -> float:
    command, alone = [*SCRIPT, model, "SiLU", str(STEPS[model])], {"OMP_NUM_THREADS": "1"}
    return float(subprocess.check_output(command, env=os.environ | alone).split()[-1])


def swapped(model: str, swap: str, folder: Path) -> float:
    settings = ["task.metric=step_time", "seed=0", "device=cpu", "workers=1", "threads=1"]
    trial = [sys.executable, "-m", "runner", "--swap", swap, *settings, "fresh=true", "out=out"]
    measure([*trial, "--", *SCRIPT, model, "ReLU", str(STEPS[model])], folder)
    with (folder / "out/scores.csv").open() as file:
        return float(list(csv.DictReader(file))[-1]["score"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(STEPS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| Model | Edited, ms | Module swap | Function swap |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for model in options.models:
            rounds = []
            for _ in range(options.rounds):  # the edited script runs between the two swaps
                module = swapped(model, SWAPS["module"], Path(folder))
                alone = edited(model)
                function = swapped(model, SWAPS["function"], Path(folder))
                rounds.append((1000 * alone, module / alone, function / alone))
            cells = (
                f"{statistics.median(found):.2f} ({min(found):.2f} to {max(found):.2f})"
                for found in zip(*rounds, strict=True)
            )
            print(f"| {model} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
