"""Whether the cost of a run stays flat as a trial grows, on a very short recipe."""

import json
import sys
import tempfile
from pathlib import Path

from measure import measure


def main() -> None:
    print("| Seeds | Seconds | Seconds a run | The same, while training | Peak GB |")
    print("| --- " * 5 + "|")
    for seeds in (50, 500):
        settings = ["variant=chained_interp", f"seed=range({seeds})", "train.steps=3", "device=cpu"]
        with tempfile.TemporaryDirectory() as folder:
            cost = measure([sys.executable, "-m", "runner", *settings], Path(folder))
            files = Path(folder).glob(".seedtrial/results/*/*/*.json")
            starts = sorted(json.loads(path.read_text())["content"]["started"] for path in files)
        steady = starts[10:]  # past each worker's imports
        during = (steady[-1] - steady[0]) / (len(steady) - 1)
        print(
            f"| {seeds} | {cost.seconds:.1f} | {cost.seconds / len(starts):.3f} | {during:.3f} "
            f"| {cost.peak_gb:.2f} |"
        )


if __name__ == "__main__":
    main()
