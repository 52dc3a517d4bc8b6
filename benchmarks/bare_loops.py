"""The product's training step on every core, with no launcher, no MLflow and no report."""

import multiprocessing
import sys
from pathlib import Path

import joblib

from runner.config.schema import LoopArm


def work(arms: list[LoopArm], seeds: range) -> None:
    from runner.tasks.builtin.training.device import configure
    from runner.tasks.builtin.training.loop import Learner, train
    from runner.tasks.builtin.training.scoring import predict, score
    from runner.worker.context import Context
    from runner.worker.warm import WarmWorker

    configure(threads=1)
    batches = WarmWorker(Context.here(Path(".seedtrial").absolute(), "bare")).batches(arms[0])
    for seed in seeds:
        for arm in arms:
            learner = Learner(arm, batches, seed)
            losses = train(learner)
            score(learner, predict(learner), losses)


def main(seeds: int, *arm_files: str) -> int:
    arms = [LoopArm.model_validate_json(Path(name).read_text()) for name in arm_files]
    cores = joblib.cpu_count()
    shares = [range(first, seeds, cores) for first in range(cores)]
    workers = [multiprocessing.Process(target=work, args=(arms, share)) for share in shares]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return any(worker.exitcode for worker in workers)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), *sys.argv[2:]))
