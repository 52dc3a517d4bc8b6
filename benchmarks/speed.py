"""Time to a verdict for the main job, against the scripts that people would write instead."""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from measure import Cost, measure

from runner.cli.inspecting import plan_for
from runner.config.schema import LoopArm, SyntheticData
from runner.tasks.builtin.data.synthetic import shapes

HERE = Path(__file__).absolute().parent
PRODUCT = [sys.executable, "-m", "runner", "variant=chained_interp", "device=cpu"]


def prepare(folder: Path) -> None:
    """Done before the clock starts for the scripts; the product does all of it on the clock."""
    [pair] = plan_for(PRODUCT[3:]).pairs
    for name, arm in (("baseline", pair.baseline), ("variant", pair.variant)):
        (folder / f"{name}.json").write_text(arm.model_dump_json(by_alias=True))
    assert isinstance(pair.baseline, LoopArm) and isinstance(pair.baseline.data, SyntheticData)
    data = pair.baseline.data
    dataset = shapes(data.train_items, data.test_items, data.side)
    mean, sd = dataset.train.inputs.mean(), dataset.train.inputs.std()
    for name, split in (("train", dataset.train), ("test", dataset.test)):
        np.save(folder / f"{name}_images.npy", ((split.inputs - mean) / sd).astype(np.float32))
        np.save(folder / f"{name}_masks.npy", split.targets)
    measure([sys.executable, "-c", "import mlflow; mlflow.search_experiments()"], folder)


def one_round(seeds: int) -> Iterator[tuple[str, Cost]]:
    sweep = f"seed=range({seeds})"
    plain = [sys.executable, str(HERE / "plain_script.py"), "-m", "chained=false,true", sweep]
    bare = [
        sys.executable,
        str(HERE / "bare_loops.py"),
        str(seeds),
        "baseline.json",
        "variant.json",
    ]
    with tempfile.TemporaryDirectory() as scripts, tempfile.TemporaryDirectory() as product:
        prepare(Path(scripts))
        yield "(a) plain script", measure(plain, Path(scripts))
        yield "(d) seedtrial", measure([*PRODUCT, sweep], Path(product))
        yield "(d) repeated", measure([*PRODUCT, sweep], Path(product))
        yield (
            "(b) on joblib",
            measure([*plain, "hydra/launcher=joblib", "threads=1"], Path(scripts)),
        )
        yield "(c) bare loops", measure(bare, Path(scripts))
    with tempfile.TemporaryDirectory() as product:
        yield "(d) stop=early", measure([*PRODUCT, sweep, "stop=early"], Path(product))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=50)
    options = parser.parse_args()
    costs = defaultdict(list)
    for _ in range(options.rounds):
        for name, cost in one_round(options.seeds):
            costs[name].append(cost)
            print(name, cost, file=sys.stderr)
    seconds = {name: statistics.median(c.seconds for c in found) for name, found in costs.items()}
    print("| | Median s | Range s | Speed against (a) | against (b) | Peak GB |")
    print("| --- " * 6 + "|")
    for name, found in sorted(costs.items()):
        times = sorted(cost.seconds for cost in found)
        ratios = [seconds[other] / seconds[name] for other in ("(a) plain script", "(b) on joblib")]
        print(
            f"| {name} | {seconds[name]:.1f} | {times[0]:.1f} to {times[-1]:.1f} | {ratios[0]:.2f} "
            f"| {ratios[1]:.2f} | {max(cost.peak_gb for cost in found):.2f} |"
        )
    print(f"\n1.1 times (c) plus 10 s is {1.1 * seconds['(c) bare loops'] + 10:.1f} s.")


if __name__ == "__main__":
    main()
