"""compare on large tables, beside what pandas takes to start and read the same files."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing import get_context
from pathlib import Path

ITEMS = 1_000_000
_CASES = {
    "A million items, right or wrong": (["right.csv"], ["--items"]),
    "A million items, a loss": (["loss.csv"], ["--items"]),
    "The same, a file for each arm, in another order": (["old.csv", "new.csv"], ["--items"]),
    "The same, Parquet": (["old.parquet", "new.parquet"], ["--items"]),
    "The same, JSON Lines": (["old.jsonl", "new.jsonl"], ["--items"]),
    "10,000 seeds": (["seeds.csv"], []),
    "500 comparisons of 400 seeds": (["arms.csv"], []),
    "The same, with a report": (["arms.csv"], ["--out", "out"]),
}
_READERS = {
    ".csv": "read_csv({!r})",
    ".parquet": "read_parquet({!r})",
    ".jsonl": "read_json({!r}, lines=True)",
}


def write_tables(folder: Path) -> None:
    import numpy as np
    import pandas as pd

    rng, ids = np.random.default_rng(0), [f"item{n}" for n in range(ITEMS)]
    right, loss = rng.random(ITEMS) < 0.8, rng.gamma(9, 1 / 3, ITEMS)
    for name, old, new in (
        ("right", right, right ^ (rng.random(ITEMS) < 0.01)),
        ("loss", loss.round(11), (loss + rng.normal(0, 0.01, ITEMS)).round(11)),
    ):
        wide = pd.DataFrame({"id": ids, "baseline": old, "variant": new})
        wide.to_csv(folder / f"{name}.csv", index=False)
    for name, column, rows in ("old", "baseline", wide), ("new", "variant", wide.sample(frac=1)):
        arm = rows[["id", column]].rename(columns={column: "loss"})
        arm.to_csv(folder / f"{name}.csv", index=False)
        arm.to_parquet(folder / f"{name}.parquet", index=False)
        arm.to_json(folder / f"{name}.jsonl", orient="records", lines=True)
    for name, seeds, arms in ("seeds", 10_000, 2), ("arms", 400, 501):
        names = ["baseline", *(f"rewrite{n}" for n in range(1, arms))]
        scores = pd.DataFrame(rng.normal(0.9, 0.01, (seeds, arms)), columns=names)
        long = scores.rename_axis("seed").reset_index().melt("seed", None, "arm", "score")
        long.to_csv(folder / f"{name}.csv", index=False)


def run(arguments: Sequence[str], folder: Path) -> tuple[float, float]:
    """Seconds, and peak gigabytes."""
    started = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise subprocess.SubprocessError(log.read().decode()[-3000:])
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In another process, since a child's peak starts from its parent's size.
        with get_context("spawn").Pool(1) as pool:
            pool.apply(write_tables, [folder])
        print("| Table | MB | pandas | compare | Ratio | Peak |\n" + "| --- " * 6 + "|")
        for title, (files, flags) in _CASES.items():
            reads = "; ".join(f"pandas.{_READERS[Path(f).suffix].format(f)}" for f in files)
            commands = (
                ["-c", f"import pandas; {reads}"],
                ["-m", "runner", "compare", *files, *flags],
            )
            times = 1 if "--out" in flags else repeats  # a report only has to finish
            costs = [[run(command, folder) for command in commands] for _ in range(times)]
            theirs, ours = (statistics.median(pair[n][0] for pair in costs) for n in (0, 1))
            size = sum((folder / file).stat().st_size for file in files) / 1e6
            print(
                f"| {title} | {size:.2g} | {theirs:.2f} s | {ours:.2f} s | {ours / theirs:.1f} | "
                f"{max(pair[1][1] for pair in costs):.2f} GB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
