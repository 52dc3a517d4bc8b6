"""Training several seeds as one batched model, which is how small models fill a GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap

from runner.analysis.errors import InputError
from runner.rewriting.modules import loose_tensors, named_tensors
from runner.tasks.builtin.training.loop import Learner, cross_entropy, learning_rate, make_optimizer


def train_stack(learners: Sequence[Learner], steps: int | None = None) -> Tensor:
    """Train each learner as `train` would, up to rounding. Returns (learners, steps) losses.

    AdamW acts on each number alone, so one optimizer over stacked weights is one for each seed.
    """
    first, recipe = learners[0], learners[0].task.train
    models = [learner.model.train() for learner in learners]
    _refuse_loose_tensors(models)
    weights, buffers = stack_module_state(models)
    optimizer = make_optimizer(weights.values(), recipe)

    def forward(state: dict[str, Tensor], inputs: Tensor) -> Tensor:
        given = dict(state)
        with first.swaps:
            logits: Tensor = functional_call(first.model, state, (inputs,))
        if rebound := [name for name in given if state[name] is not given[name]]:
            raise _cannot_stack(f"its forward assigns a new tensor to {rebound[0]}")
        return logits

    streams = [learner.training_batches() for learner in learners]
    losses = torch.empty(len(learners), steps or recipe.steps, device=first.batches.device)
    for step in range(losses.shape[1]):
        optimizer.param_groups[0]["lr"] = learning_rate(recipe, step)
        inputs, targets = map(torch.stack, zip(*map(next, streams), strict=True))
        try:
            logits = vmap(forward)(weights | buffers, inputs)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            random = "it draws random numbers (dropout?), which a stack cannot give each seed apart"
            raise _cannot_stack(random if "random" in str(error) else str(error)) from None
        loss = cross_entropy(logits, targets, stacked=True)
        optimizer.zero_grad()
        loss.sum().backward()
        optimizer.step()
        losses[:, step] = loss.detach()
    with torch.no_grad():
        for index, model in enumerate(models):
            for name, tensor in named_tensors(model).items():
                tensor.copy_((weights | buffers)[name][index])
    return losses


def _refuse_loose_tensors(models: Sequence[nn.Module]) -> None:
    for tensors in zip(*map(loose_tensors, models), strict=True):
        if not all(torch.equal(tensors[0], tensor) for tensor in tensors):
            raise _cannot_stack("it keeps a random tensor that is neither a parameter nor a buffer")


def _cannot_stack(reason: str) -> InputError:
    return InputError(f"The model cannot be stacked: {reason.split('. ')[0]}. Use stack=1.")
