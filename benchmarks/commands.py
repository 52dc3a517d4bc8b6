"""What a trial adds to a user's command: against a shell loop."""

import argparse
import os
import statistics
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    ratios = []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as folder:
            ratios.append(against_a_shell_loop(options.seeds, Path(folder)))
    each = ", ".join(f"{one:.3f}" for one in ratios)
    print(f"A trial over a shell loop: median {statistics.median(ratios):.3f} ({each})")


if __name__ == "__main__":
    main()
