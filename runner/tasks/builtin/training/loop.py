"""Training one seed of an arm."""

import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from runner.analysis.errors import InputError
from runner.analysis.notes import Note
from runner.analysis.numerics.state import seed_everything
from runner.analysis.outputs.inside import Inside
from runner.analysis.tensors.values import weights_fingerprint
from runner.rewriting.interception import give_apply_python_code
from runner.rewriting.swaps import Swaps
from runner.runtimes.choice import runtime_for
from runner.tasks.builtin.data.dataset import VOID
from runner.tasks.builtin.settings import LoopSettings, Recipe
from runner.tasks.builtin.training.batches import Batches
from runner.tasks.builtin.training.network import Stream, build_model, stream_seed
from runner.tasks.interface import Arm


class Learner:
    """An arm's model for one seed, with the rewrites in force whenever it is called."""

    def __init__(
        self,
        arm: Arm,
        batches: Batches,
        seed: int,
        loaded: nn.Module | None = None,
        swaps: Swaps | None = None,
    ) -> None:
        """`loaded` has its weights, and its modules swapped. Without it a new model is built."""
        task = self.task = LoopSettings.of(arm)
        self.batches, self.seed = batches, seed
        model = build_model(task, batches, seed) if loaded is None else loaded
        self.initial_weights = weights_fingerprint(model)
        self.swaps = swaps or Swaps(arm.variant.rewrites)
        model = self.swaps.adopt(model) if loaded is None else self.swaps.attach(model)
        self.model = model.to(batches.device)
        self._runtime = runtime_for(change.spec()) if (change := arm.variant.runtime) else None
        if self._runtime:
            self._runtime.prepare(self.model)
        self._layout = torch.contiguous_format
        # Many networks call view() on activations, and vmap cannot convert them.
        wanted = (
            not task.users_model if task.train.channels_last is None else task.train.channels_last
        )
        if wanted and task.stack == 1:
            self._layout = torch.channels_last if batches.segments else torch.channels_last_3d
            for weight in self.model.parameters():
                if not is_lazy(weight) and weight.ndim == (4 if batches.segments else 5):
                    weight.data = weight.data.contiguous(memory_format=self._layout)

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._runtime:
            logits = self._runtime(self.model, self._forward, (inputs,), {})
        else:
            logits = self._forward(inputs)
        pixels = inputs.shape[2:] if self.batches.segments else ()
        shape = (len(inputs), self.batches.classes, *pixels)
        if not isinstance(logits, Tensor) or logits.shape != shape:
            got = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise InputError(
                f"The model gave {got} for inputs of shape {tuple(inputs.shape)}; the task needs "
                f"logits of shape {shape}."
            )
        return logits

    @property
    def shows_layers(self) -> bool:
        return not self._runtime or self._runtime.shows_layers

    @property
    def notes(self) -> list[Note]:
        return [*self.swaps.notes, *(self._runtime.notes if self._runtime else ())]

    def look_inside(self, inputs: Tensor) -> Inside | None:
        if not self._runtime:
            return None
        return self._runtime.look_inside(self.model, self._forward, (inputs,), {})

    def _forward(self, inputs: Tensor) -> Any:
        with self.swaps:
            return self.model(inputs)

    def training_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        seed = stream_seed(self.seed, Stream.BATCHES, self.task.train.stream)
        return self.batches.training(self.task.train, np.random.default_rng(seed), self._layout)

    def held_out_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        return self.batches.held_out(self.task.train, self._layout)


def make_optimizer(weights: Iterable[Tensor], recipe: Recipe) -> torch.optim.Optimizer:
    weights = list(weights)
    fused = not any(weight.is_meta for weight in weights)
    return torch.optim.AdamW(weights, recipe.lr, weight_decay=recipe.weight_decay, fused=fused)


def train(learner: Learner) -> Tensor:
    """Returns each step's loss. Nothing here waits for the device."""
    recipe, device = learner.task.train, learner.batches.device
    optimizer = make_optimizer(learner.model.parameters(), recipe)
    seed_everything(stream_seed(learner.seed, Stream.DROPOUT, recipe.stream))
    learner.model.train()
    losses = torch.empty(recipe.steps, device=device)
    for step, (inputs, targets) in zip(
        range(recipe.steps), learner.training_batches(), strict=False
    ):
        optimizer.param_groups[0]["lr"] = learning_rate(recipe, step)
        with learner.swaps.outside_the_model():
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


def configure(*, tf32: bool = False, deterministic: bool = False) -> None:
    """Set torch up so that nothing alters the op under test."""
    give_apply_python_code()  # before the user's network is imported
    # The older switches: torch.export and cudnn.flags read them, which raises after the newer.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    # Off by default, since on CUDA it replaces bilinear resizing by other ops.
    # The first call of the switch takes seconds.
    if deterministic != torch.are_deterministic_algorithms_enabled():
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(deterministic)
