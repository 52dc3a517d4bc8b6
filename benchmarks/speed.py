"""Time to a verdict for the main job, against the scripts that people would write instead."""

import argparse
import pickle
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from measure import Cost, measure

from runner.config.plan import plan_for
from runner.tasks.builtin.data.synthetic import shapes
from runner.tasks.builtin.settings import LoopSettings, SyntheticData

HERE = Path(__file__).absolute().parent
PRODUCT = [sys.executable, "-m", "runner", "variant=chained_interp", "device=cpu"]


def prepare(folder: Path) -> None:
    """Done before the clock starts for the scripts; the product does all of it on the clock."""
    [pair] = plan_for(PRODUCT[3:]).pairs
    (folder / "arms.pickle").write_bytes(pickle.dumps([pair.baseline, pair.variant]))
    data = LoopSettings.of(pair.baseline).data
    assert isinstance(data, SyntheticData)
    dataset = shapes(data.train_items, data.test_items, data.side)
    mean, sd = dataset.train.inputs.mean(), dataset.train.inputs.std()
    for name, split in (("train", dataset.train), ("test", dataset.test)):
        np.save(folder / f"{name}_images.npy", ((split.inputs - mean) / sd).astype(np.float32))
        np.save(folder / f"{name}_masks.npy", split.targets)
    measure([sys.executable, "-c", "import mlflow; mlflow.search_experiments()"], folder)


def one_round(seeds: int, *, scripts: bool) -> Iterator[tuple[str, Cost]]:
    sweep = f"seed=range({seeds})"
    plain = [sys.executable, str(HERE / "plain_script.py"), "-m", "chained=false,true", sweep]
    bare = [sys.executable, str(HERE / "bare_loops.py"), str(seeds), "arms.pickle"]
    with tempfile.TemporaryDirectory() as name:
        prepared, product, early = (Path(tempfile.mkdtemp(dir=name)) for _ in range(3))
        prepare(prepared)
        yield "(c) bare loops", measure(bare, prepared)
        yield "(d) seedtrial", measure([*PRODUCT, sweep], product)
        yield "(d) repeated", measure([*PRODUCT, sweep], product)
        if scripts:
            yield "(b) on joblib", measure([*plain, "hydra/launcher=joblib", "threads=1"], prepared)
            yield "(d) stop=early", measure([*PRODUCT, sweep, "stop=early"], early)
            yield "(a) plain script", measure(plain, prepared)


def paired_ratios(one: list[Cost], other: list[Cost]) -> list[float]:
    """For each round that has both, since the machine's speed drifts."""
    return [a.seconds / b.seconds for a, b in zip(one, other, strict=False)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--full-rounds", type=int, default=1, help="those that time every way")
    parser.add_argument("--seeds", type=int, default=50)
    options = parser.parse_args()
    if options.full_rounds < 1:
        parser.error("--full-rounds must be 1 or more")
    costs = defaultdict(list)
    for number in range(options.rounds):
        for name, cost in one_round(options.seeds, scripts=number < options.full_rounds):
            costs[name].append(cost)
            print(name, cost, file=sys.stderr)
    seconds = {name: statistics.median(c.seconds for c in found) for name, found in costs.items()}
    print("| | Median s | Range s | Speed against (a) | against (b) | Peak GB |")
    print("| --- " * 6 + "|")
    for name, found in sorted(costs.items()):
        times = sorted(cost.seconds for cost in found)
        ratios = [
            statistics.median(paired_ratios(costs[other], found))
            for other in ("(a) plain script", "(b) on joblib")
        ]
        print(
            f"| {name} | {seconds[name]:.1f} | {times[0]:.1f} to {times[-1]:.1f} | {ratios[0]:.2f} "
            f"| {ratios[1]:.2f} | {max(cost.peak_gb for cost in found):.2f} |"
        )
    print("\nWithin each round, where the two ran one after the other:")
    for name, other in (("(d) seedtrial", "(c) bare loops"), ("(d) repeated", "(d) seedtrial")):
        ratios = paired_ratios(costs[name], costs[other])
        each = ", ".join(f"{ratio:.3f}" for ratio in ratios)
        print(f"{name} over {other}: median {statistics.median(ratios):.3f} ({each})")


if __name__ == "__main__":
    main()
