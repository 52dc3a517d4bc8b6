"""Scoring a model on held-out data."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from runner.analysis.numerics.state import seed_everything
from runner.analysis.outputs.module_recorder import ModuleRecorder
from runner.store.results import Outcome, Status
from runner.tasks.builtin.data.dataset import VOID
from runner.tasks.builtin.details import EXAMPLES, LoopDetails, pack, thumbnail
from runner.tasks.builtin.training import metrics
from runner.tasks.builtin.training.loop import Learner
from runner.tasks.builtin.training.network import Stream, stream_seed

CURVE_POINTS = 25


@dataclass(frozen=True)
class Predictions:
    batches: list[tuple[Tensor, Tensor]]
    """Predicted and true classes."""
    finite: bool

    def share_changed(self, other: "Predictions") -> float:
        """Of the videos, or of the pixels that are not void."""
        changed, total = 0, 0
        for (own, true), (others, _) in zip(self.batches, other.batches, strict=True):
            counted = true != (VOID if true.ndim > 1 else -1)
            changed += int((counted & (own != others)).count_nonzero())
            total += int(counted.count_nonzero())
        return changed / total


@torch.no_grad()
def predict(learner: Learner, recorder: ModuleRecorder | None = None) -> Predictions:
    learner.model.eval()
    seed_everything(stream_seed(learner.seed, Stream.EVALUATION, learner.task.train.stream))
    batches, finite = [], []
    for inputs, targets in learner.held_out_batches():
        logits = _recorded(learner, recorder, inputs, targets) if recorder else learner(inputs)
        finite.append(logits.abs().max().isfinite())
        batches.append((logits.max(1).indices.to(targets.dtype), targets))
    return Predictions(batches, bool(torch.stack(finite).all()))


def _recorded(
    learner: Learner, recorder: ModuleRecorder, inputs: Tensor, targets: Tensor
) -> Tensor:
    """Pixels are recorded as the tokens of a sequence are, with the void ones for its padding."""
    mask = {"attention_mask": (targets != VOID).flatten(1)} if targets.ndim > 1 else {}
    logits = []

    def compute() -> dict[str, Tensor]:
        logits.append(learner(inputs))
        return {"logits": logits[0].flatten(2).mT if mask else logits[0]}

    recorder.call(
        "0 model",
        learner.model,
        compute,
        (inputs,),
        mask,
        layers=learner.shows_layers,
        inside=partial(learner.look_inside, inputs),
    )
    return logits[0]


def score(
    learner: Learner,
    predictions: Predictions,
    losses: Tensor | None = None,
    *,
    by_item: bool = False,
) -> Outcome:
    batches, metric = learner.batches, learner.task.metric
    finite = predictions.finite and (losses is None or bool(losses.isfinite().all()))
    scores = {}
    if finite and batches.segments:
        scores = metrics.segmentation(predictions.batches, batches.classes)
    elif finite:
        scores = metrics.classification(predictions.batches)
    items = len(batches.dataset.test.inputs)
    details = LoopDetails(
        test_items=items,
        step=None if batches.segments else 1 / items,
        predictions=_examples(learner, predictions) if finite and batches.segments else None,
    )
    return Outcome(
        status=Status.FINISHED if finite else Status.DIVERGED,
        metric=metric,
        score=scores.get(metric),
        metrics=scores,
        item_scores=_item_scores(learner, predictions) if finite and by_item else None,
        curve=[] if losses is None else _curve(losses.cpu()),
        fired=learner.swaps.fired,
        notes=learner.notes,
        initial_weights=learner.initial_weights,
    ).with_details(details)


def _examples(learner: Learner, predictions: Predictions) -> str:
    maps = [one for predicted, _ in predictions.batches[:EXAMPLES] for one in predicted[:EXAMPLES]]
    extents = learner.batches.dataset.test.extents[:EXAMPLES]
    return pack([thumbnail(m.cpu().numpy(), e) for m, e in zip(maps, extents, strict=False)])


def _item_scores(learner: Learner, predictions: Predictions) -> list[float | None]:
    """1 or 0 for each video; mean IoU for each image that is not all void."""
    items = [item for batch in predictions.batches for item in zip(*batch, strict=True)]
    if not learner.batches.segments:
        return [float(predicted == true) for predicted, true in items]
    return [
        metrics.segmentation([(predicted[None], true[None])], learner.batches.classes)["miou"]
        for predicted, true in items
        if (true != VOID).any()
    ]


def _curve(losses: Tensor) -> list[tuple[int, float]]:
    curve, step = [], 0
    for stretch in losses.double().tensor_split(min(CURVE_POINTS, len(losses))):
        step += len(stretch)
        if stretch.mean().isfinite():
            curve.append((step, float(stretch.mean())))
    return curve
