"""Training one seed of an arm."""

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parameter import is_lazy

from runner.analysis.errors import InputError
from runner.analysis.numerics.state import seed_everything
from runner.config.schema import LoopArm, Recipe
from runner.data.dataset import VOID
from runner.swapping.swaps import Swaps
from runner.training.batches import Batches
from runner.training.checkpoints import load_weights
from runner.training.network import build_model, weights_fingerprint
from runner.training.streams import Stream, stream_seed


class Learner:
    """An arm's model for one seed, with the rewrites in force whenever it is called."""

    def __init__(
        self, arm: LoopArm, batches: Batches, seed: int, weights: Mapping[str, Tensor] | None = None
    ) -> None:
        self.arm, self.batches, self.seed = arm, batches, seed
        model = build_model(arm, batches, seed)
        if weights is not None:
            load_weights(model, weights)
        self.initial_weights = weights_fingerprint(model)
        self.swaps = Swaps(arm.variant.rewrites)
        self.model = self.swaps.adopt(model).to(batches.device)
        self._layout = torch.contiguous_format
        # Many networks call view() on activations, and vmap cannot convert them.
        wanted = not arm.users_model if arm.train.channels_last is None else arm.train.channels_last
        if wanted and arm.stack == 1:
            self._layout = torch.channels_last if batches.segments else torch.channels_last_3d
            for weight in self.model.parameters():
                if not is_lazy(weight) and weight.ndim == (4 if batches.segments else 5):
                    weight.data = weight.data.contiguous(memory_format=self._layout)

    def __call__(self, inputs: Tensor) -> Tensor:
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
        return self.batches.training(self.arm.train, np.random.default_rng(seed), self._layout)

    def held_out_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        return self.batches.held_out(self.arm.train, self._layout)


def make_optimizer(weights: Iterable[Tensor], recipe: Recipe) -> torch.optim.Optimizer:
    weights = list(weights)
    fused = not any(weight.is_meta for weight in weights)
    return torch.optim.AdamW(weights, recipe.lr, weight_decay=recipe.weight_decay, fused=fused)


def train(learner: Learner) -> Tensor:
    """Returns each step's loss. Nothing here waits for the device."""
    recipe, device = learner.arm.train, learner.batches.device
    optimizer = make_optimizer(learner.model.parameters(), recipe)
    seed_everything(stream_seed(learner.seed, Stream.DROPOUT, recipe.stream))
    learner.model.train()
    losses = torch.empty(recipe.steps, device=device)
    for step, (inputs, targets) in zip(
        range(recipe.steps), learner.training_batches(), strict=False
    ):
        optimizer.param_groups[0]["lr"] = learning_rate(recipe, step)
        loss = cross_entropy(learner(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses[step] = loss.detach()
    return losses


def learning_rate(recipe: Recipe, step: int) -> float:
    warm_up = math.ceil(recipe.steps / 10)
    return recipe.lr * min(
        (step + 1) / warm_up, (recipe.steps - step) / (recipe.steps - warm_up + 1)
    )


def cross_entropy(logits: Tensor, targets: Tensor, *, stacked: bool = False) -> Tensor:
    """The mean over what is not void, for each seed of a stack; zero if all of it is void."""
    seeds = targets.shape[:stacked]
    void = VOID if targets.ndim > 1 + stacked else -1
    losses = F.cross_entropy(
        logits.flatten(0, int(stacked)),
        targets.flatten(0, int(stacked)).long(),
        ignore_index=void,
        reduction="none",
    )
    return losses.view(*seeds, -1).sum(-1) / (targets != void).view(*seeds, -1).sum(-1).clamp(min=1)
