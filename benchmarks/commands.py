"""What a trial adds to a user's command: against a shell loop, and against a source edit."""

import argparse
import csv
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import measure

HERE = Path(__file__).absolute().parent
SCRIPT = HERE.parent / "examples/own_script/train.py"
SEEDTRIAL = [sys.executable, "-m", "runner"]


def against_a_shell_loop(seeds: int, folder: Path) -> float:
    """The loop has the change in a copy of the source, and every core, with one thread a run."""
    cores, source = os.cpu_count() or 1, SCRIPT.read_text()
    (folder / "train.py").write_text(source)
    (folder / "edited.py").write_text(source.replace('activation="gelu"', 'activation="relu"'))
    assert (folder / "edited.py").read_text() != source
    runs = "\n".join(f"{name}.py --seed {s}" for s in range(seeds) for name in ("train", "edited"))
    (folder / "runs.txt").write_text(runs)
    loop = ["env", "OMP_NUM_THREADS=1", "xargs", "-a", "runs.txt", "-L1", f"-P{cores}"]
    swap = ["--swap", "torch.nn.functional.gelu=torch.nn.functional.relu", "task.metric=accuracy"]
    plan = [f"seed=range({seeds})", f"workers={cores}", "device=cpu"]
    command = ["--", sys.executable, "train.py", "--seed", "{seed}"]
    shell = measure([*loop, sys.executable], folder).seconds
    trial = measure([*SEEDTRIAL, *swap, *plan, *command], folder).seconds
    print(f"shell loop {shell:.1f} s, trial {trial:.1f} s", file=sys.stderr)
    return trial / shell


def against_a_source_edit(folder: Path) -> float:
    """The median step, which the script times itself."""
    step = [sys.executable, str(HERE / "resnet_step.py")]
    alone = os.environ | {"OMP_NUM_THREADS": "1"}
    edited = float(subprocess.check_output([*step, "silu"], env=alone).split()[-1])
    swap = ["--swap", "torch.nn.functional.relu=torch.nn.functional.silu", "task.metric=step_time"]
    measure([*SEEDTRIAL, *swap, "seed=0", "device=cpu", "out=out", "--", *step, "relu"], folder)
    with (folder / "out/scores.csv").open() as file:
        swapped = float(list(csv.DictReader(file))[-1]["score"])
    print(f"step: edited {edited:.4f} s, swapped {swapped:.4f} s", file=sys.stderr)
    return swapped / edited


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    for name, ratio in (
        ("A trial over a shell loop", lambda folder: against_a_shell_loop(options.seeds, folder)),
        ("A swapped step over an edited one", against_a_source_edit),
    ):
        ratios = []
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as folder:
                ratios.append(ratio(Path(folder)))
        each = ", ".join(f"{one:.3f}" for one in ratios)
        print(f"{name}: median {statistics.median(ratios):.3f} ({each})")


if __name__ == "__main__":
    main()
