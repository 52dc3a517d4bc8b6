"""One run of the built-in loop, in a run process."""

import io
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from runner.analysis.outputs.module_recorder import ModuleRecorder
from runner.cache.fingerprints import fingerprint
from runner.cache.recording import unrecorded
from runner.changes import Variant
from runner.rewriting.restoring import Weights, load_trained
from runner.rewriting.swaps import Swaps
from runner.store.files import write_whole
from runner.store.results import Outcome
from runner.tasks.builtin.data import cache
from runner.tasks.builtin.settings import LoopSettings
from runner.tasks.builtin.training.batches import Batches
from runner.tasks.builtin.training.loop import Learner, configure, train
from runner.tasks.builtin.training.network import build_model, load_weights, read_weights
from runner.tasks.builtin.training.scoring import predict, score
from runner.tasks.builtin.training.stack import train_stack
from runner.tasks.command.run_setup import set_up_run
from runner.tasks.interface import Arm, Run

_DATA_SETS_KEPT = 2
_batches: dict[str, Batches] = {}


def set_up(run: Run) -> Batches:
    """Set torch's switches for the arm. Returns its data, which the process keeps on the device."""
    task = LoopSettings.of(run.arm)
    configure(tf32=task.train.tf32, deterministic=task.train.deterministic)
    with unrecorded():
        found = cache.data_fingerprint(task, run.cache_key.get("data files"))
        key = fingerprint(
            [task.segments, task.data.model_dump(), task.train.crop, found, run.device]
        )
        if key not in _batches:
            if len(_batches) == _DATA_SETS_KEPT:
                del _batches[next(iter(_batches))]
            dataset = cache.prepare(task, found, run.results / "data")
            _batches[key] = Batches(dataset, torch.device(run.device))
    return _batches[key]


def train_and_score(run: Run) -> list[Outcome]:
    batches, seeds = set_up(run), run.stack or run.seeds
    shadow = run.shadow() if run.shadow else None
    learners = [Learner(run.arm, batches, seed, swaps=shadow) for seed in seeds]
    losses = train_stack(learners) if run.stack else train(learners[0])[None]
    wanted = [seeds.index(seed) for seed in run.seeds]
    for index in wanted:
        learners[index].swaps.count_as(learners[0].swaps)
    outcomes = [score(learners[i], predict(learners[i]), losses[i]) for i in wanted]
    learners[0].swaps.finish()
    for index, path in zip(wanted, run.weights_to, strict=False):
        buffer = io.BytesIO()
        torch.save(learners[index].model.state_dict(), buffer)
        write_whole(path, buffer.getvalue())
    return outcomes


class _LeftToTheTap(Swaps):
    """The tap makes the arm's changes, as it does in a user's script."""

    def __enter__(self) -> Swaps:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def outside_the_model(self) -> Any:
        return nullcontext()


def train_in_lockstep(run: Run) -> None:
    batches = set_up(run)
    set_up_run(run)
    unchanged = replace(run.arm, variant=Variant(run.arm.variant.name))
    learner = Learner(unchanged, batches, run.seeds[0], swaps=_LeftToTheTap(()))
    train(learner)
    predict(learner)


def evaluate(run: Run) -> Outcome:
    """A variant's outcome also has the share of the baseline's predictions that it changed."""
    assert run.weights
    batches = set_up(run)
    with unrecorded():
        weights = read_weights(run.weights)
    if run.outputs_to:
        learner = loaded(run.arm, weights, run, batches)
        return score(learner, predict(learner, ModuleRecorder(run.outputs_to)), by_item=True)
    before = run.baseline and predict(loaded(run.baseline, weights, run, batches))
    learner = loaded(run.arm, weights, run, batches)
    predictions = predict(learner)
    outcome = score(learner, predictions)
    changed = {"predictions_changed": predictions.share_changed(before)} if before else {}
    return outcome.model_copy(update={"metrics": outcome.metrics | changed})


def loaded(arm: Arm, weights: Weights, run: Run, batches: Batches) -> Learner:
    """Weights that we trained have the baseline's rewrites in them. The user's have none."""
    ours = run.baseline.variant.rewrites if run.baseline and not arm.mode.weights else ()
    model = build_model(LoopSettings.of(arm), batches, run.seeds[0])
    model = load_trained(model, weights, ours, arm.variant.rewrites, load_weights)
    return Learner(arm, batches, run.seeds[0], model)
