"""The product's training step on every core, with no launcher, no MLflow and no report."""

import multiprocessing
import pickle
import sys
from pathlib import Path

import joblib

from runner.tasks.interface import Arm, Run


def work(arms: list[Arm], seeds: range) -> None:
    import torch

    from runner.execution.run_process import keep_freed_memory
    from runner.tasks.builtin.runs import set_up
    from runner.tasks.builtin.training.loop import Learner, train
    from runner.tasks.builtin.training.scoring import predict, score

    torch.set_num_threads(1)
    keep_freed_memory()
    batches = set_up(Run(arms[0], (), "cpu", Path(".seedtrial").absolute(), (), {}))
    for seed in seeds:
        for arm in arms:
            learner = Learner(arm, batches, seed)
            losses = train(learner)
            score(learner, predict(learner), losses)


def main(seeds: int, arms_file: str) -> int:
    arms = pickle.loads(Path(arms_file).read_bytes())
    cores = joblib.cpu_count()
    shares = [range(first, seeds, cores) for first in range(cores)]
    workers = [multiprocessing.Process(target=work, args=(arms, share)) for share in shares]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return any(worker.exitcode for worker in workers)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2]))
