"""Training one seed of an arm, and scoring it on held-out data."""

import math
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from runner.analysis.errors import InputError
from runner.config.schema import Arm, Recipe
from runner.data.dataset import VOID
from runner.record.examples import EXAMPLES, pack, thumbnail
from runner.record.results import Outcome, Status
from runner.swapping.swaps import Swaps
from runner.training import metrics
from runner.training.batches import Batches
from runner.training.network import build_model, weights_digest
from runner.training.streams import Stream, seed_everything, stream_seed

CURVE_POINTS = 25


class Learner:
    """An arm's model for one seed, with the rewrites in force whenever it is called."""

    def __init__(self, arm: Arm, batches: Batches, seed: int) -> None:
        self.arm, self.batches, self.seed = arm, batches, seed
        self.swaps = Swaps(arm.variant.rewrites)
        self._layout = torch.contiguous_format
        model = self.swaps.adopt(build_model(arm, batches, seed))
        self.initial_weights = weights_digest(model)
        self.model = model.to(batches.device)
        if arm.train.channels_last:
            self._layout = torch.channels_last if batches.segments else torch.channels_last_3d
            for weight in self.model.parameters():
                if weight.ndim == (4 if batches.segments else 5):
                    weight.data = weight.data.contiguous(memory_format=self._layout)

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs = inputs.contiguous(memory_format=self._layout)
        with self.swaps:
            logits = self.model(inputs)
        shape = (len(inputs), self.batches.classes, *inputs.shape[2:] * self.batches.segments)
        if not isinstance(logits, Tensor) or logits.shape != shape:
            got = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise InputError(
                f"The model gave {got} for inputs of shape {tuple(inputs.shape)}; the task needs "
                f"logits of shape {shape}."
            )
        return logits

    def training_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        seed = stream_seed(self.seed, Stream.BATCHES, self.arm.train.stream)
        return self.batches.training(self.arm.train, np.random.default_rng(seed))


def run(arm: Arm, batches: Batches, seed: int) -> Outcome:
    learner = Learner(arm, batches, seed)
    return score(learner, train(learner))


def train(learner: Learner) -> Tensor:
    """Returns each step's loss. Nothing here waits for the device."""
    recipe, device = learner.arm.train, learner.batches.device
    optimizer = torch.optim.AdamW(
        learner.model.parameters(),
        lr=recipe.lr,
        weight_decay=recipe.weight_decay,
        fused=device.type != "meta",
    )
    seed_everything(stream_seed(learner.seed, Stream.DROPOUT, recipe.stream))
    learner.model.train()
    losses = torch.empty(recipe.steps, device=device)
    for step, (inputs, targets) in zip(range(recipe.steps), learner.training_batches(), strict=False):
        optimizer.param_groups[0]["lr"] = learning_rate(recipe, step)
        loss = cross_entropy(learner(inputs), targets)
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        losses[step] = loss.detach()
    return losses


def learning_rate(recipe: Recipe, step: int) -> float:
    warm_up = math.ceil(recipe.steps / 10)
    return recipe.lr * min((step + 1) / warm_up, (recipe.steps - step) / (recipe.steps - warm_up + 1))


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean over what is not void; zero, and not NaN, for a batch that is all void."""
    if targets.ndim == 1:
        return F.cross_entropy(logits, targets)
    losses = F.cross_entropy(logits, targets, ignore_index=VOID, reduction="none")
    return losses.sum() / (targets != VOID).count_nonzero().clamp(min=1)


@torch.no_grad()
def score(learner: Learner, losses: Tensor) -> Outcome:
    batches, metric = learner.batches, learner.arm.task.metric
    finite, examples = [losses.isfinite().all()], []

    def predictions() -> Iterator[tuple[Tensor, Tensor]]:
        for inputs, targets in batches.held_out(learner.arm.train):
            logits = learner(inputs)
            finite.append(logits.abs().max().isfinite())
            predicted = logits.max(1).indices
            examples.extend(predicted[: EXAMPLES - len(examples)].cpu().numpy())
            yield predicted, targets

    learner.model.eval()
    items = len(batches.dataset.test.inputs)
    if batches.segments:
        scores = metrics.segmentation(predictions(), batches.classes)
        extents = batches.dataset.test.extents
        packed = pack([thumbnail(one, extent) for one, extent in zip(examples, extents, strict=False)])
    else:
        scores, packed = metrics.classification(predictions()), None
    diverged = not torch.stack(finite).all()
    return Outcome(
        status=Status.DIVERGED if diverged else Status.FINISHED,
        metric=metric,
        score=None if diverged else scores[metric],
        metrics={} if diverged else scores,
        curve=_curve(losses.cpu()),
        fired=learner.swaps.fired,
        warnings=learner.swaps.missed,
        initial_weights=learner.initial_weights,
        test_items=items,
        step=None if batches.segments else 1 / items,
        predictions=None if diverged else packed,
    )


def _curve(losses: Tensor) -> list[tuple[int, float]]:
    curve, step = [], 0
    for stretch in losses.double().tensor_split(min(CURVE_POINTS, len(losses)) or 1):
        step += len(stretch)
        if stretch.mean().isfinite():
            curve.append((step, float(stretch.mean())))
    return curve
