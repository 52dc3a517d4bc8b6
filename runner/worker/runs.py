"""Carrying out a training order in the built-in loop."""

import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from runner.config.schema import LoopArm
from runner.record.files import fingerprint, write_whole
from runner.record.results import WEIGHTS, Outcome, Results, Status, result_id
from runner.training.checkpoints import read_weights
from runner.training.loop import Learner, train
from runner.training.scoring import Predictions, predict, score
from runner.training.stack import train_stack
from runner.worker.failures import as_failure
from runner.worker.orders import Failure, KeyedArm, Training
from runner.worker.warm import WarmWorker


@dataclass(frozen=True)
class _Scored:
    outcome: Outcome
    predictions: Predictions
    weights: dict[str, Tensor]


def crashed(failure: Failure) -> Outcome:
    return Outcome(status=Status.CRASHED, error=failure.message, refused=failure.refused)


def outcomes(order: Training, worker: WarmWorker) -> Iterator[tuple[KeyedArm, int, Outcome]]:
    keyed, context = order.keyed, worker.context
    arm = keyed.arm
    assert isinstance(arm, LoopArm)
    attachments = Results(context.results).attachments
    stored = attachments(order.source) / WEIGHTS if order.source else None
    if weights := arm.weights or stored:
        trained = {order.seeds[0]: _evaluate(arm, order.seeds[0], read_weights(weights), worker)}
    else:
        trained = _train(arm, order, worker)
    for seed, baseline in trained.items():
        source = order.source or result_id(keyed.key, seed, context.trial, context.attempt)
        if not order.source:
            keep = arm.apply == "inference" and not arm.weights
            saved = _save(baseline.weights, attachments(source) / WEIGHTS) if keep else None
            yield keyed, seed, baseline.outcome.model_copy(update={"saved_weights": saved})
        for other in order.evaluated:
            assert isinstance(other.arm, LoopArm)
            try:
                scored = _evaluate(other.arm, seed, baseline.weights, worker)
                outcome = _beside(scored, baseline)
            except Exception as error:
                outcome = crashed(as_failure(error))
            yield other, seed, outcome.model_copy(update={"source": source})


def _train(arm: LoopArm, order: Training, worker: WarmWorker) -> dict[int, _Scored]:
    batches = worker.batches(arm)

    def run() -> dict[int, tuple[Outcome, Predictions, Learner]]:
        learners = [Learner(arm, batches, seed) for seed in order.stack or order.seeds]
        losses = train_stack(learners) if order.stack else train(learners[0])[None]
        scored = {}
        for learner, curve in zip(learners, losses, strict=True):
            if learner.seed in order.seeds and learner.seed not in scored:
                learner.swaps.count_as(learners[0].swaps)
                scored[learner.seed] = learner, curve
        return {
            seed: (score(learner, predictions := predict(learner), curve), predictions, learner)
            for seed, (learner, curve) in scored.items()
        }

    answers, reads = worker.call(arm, run)
    return {
        seed: _Scored(outcome.model_copy(update={"reads": reads}), seen, learner.model.state_dict())
        for seed, (outcome, seen, learner) in answers.items()
    }


def _evaluate(
    arm: LoopArm, seed: int, weights: Mapping[str, Tensor], worker: WarmWorker
) -> _Scored:
    batches = worker.batches(arm)

    def run() -> tuple[Outcome, Predictions]:
        learner = Learner(arm, batches, seed, weights)
        predictions = predict(learner)
        return score(learner, predictions), predictions

    (outcome, predictions), reads = worker.call(arm, run)
    return _Scored(outcome.model_copy(update={"reads": reads}), predictions, dict(weights))


def _beside(scored: _Scored, baseline: _Scored) -> Outcome:
    changed = {"predictions_changed": scored.predictions.share_changed(baseline.predictions)}
    return scored.outcome.model_copy(update={"metrics": scored.outcome.metrics | changed})


def _save(weights: dict[str, Tensor], path: Path) -> str:
    buffer = io.BytesIO()
    torch.save(weights, buffer)
    write_whole(path, buffer.getvalue())
    return fingerprint(buffer.getvalue())
