"""An arm of the built-in loop on its first batch, in a run process."""

import numpy as np
import torch
from torch import nn

from runner.analysis.errors import InputError
from runner.instrument.model_calls import ModelCall, Sample
from runner.tasks.builtin.details import EXAMPLES, DataPreview, pack, thumbnail
from runner.tasks.builtin.runs import loaded, set_up
from runner.tasks.builtin.settings import LoopSettings
from runner.tasks.builtin.training.batches import Batches
from runner.tasks.builtin.training.loop import Learner, cross_entropy
from runner.tasks.builtin.training.network import build_model, load_weights, read_weights
from runner.tasks.builtin.training.stack import train_stack
from runner.tasks.interface import Run

_CONTEXT_BYTES = 700e6  # what CUDA itself takes in each process
_MOST_WORKERS_A_GPU = 4


def try_one_step(run: Run) -> DataPreview:
    """One training step and one evaluation batch, to see the rewrites fire and the memory used."""
    arm, batches, on_gpu = run.arm, set_up(run), run.device == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    # An arm that is only evaluated counts what fires in evaluation, on weights of the right form.
    if run.weights:
        learner = loaded(arm, read_weights(run.weights), run, batches)
    elif run.baseline:
        learner = loaded(arm, Learner(run.baseline, batches, 0).model.state_dict(), run, batches)
    else:
        learner = Learner(arm, batches, 0)
        _train_one_step(learner, [Learner(arm, batches, s) for s in range(1, learner.task.stack)])
    learner.model.eval()
    with torch.no_grad():
        learner(next(learner.held_out_batches())[0])
    return DataPreview(
        fired=learner.swaps.fired,
        notes=learner.swaps.notes,
        note=f"Data: {batches.dataset.describe()}",
        workers_a_gpu=_workers_a_gpu(learner) if on_gpu else 1,
        chance=_chance(batches),
        examples=_examples(batches) if batches.segments else None,
    )


def first_batch(run: Run) -> Sample:
    baseline = run.baseline or run.arm
    old, new = LoopSettings.of(baseline), LoopSettings.of(run.arm)
    if (old.data, old.train.crop) != (new.data, new.train.crop):
        raise InputError("Both arms must see one batch here, but the variant changes the data.")
    batches, [seed] = set_up(run), run.seeds

    def build(task: LoopSettings) -> nn.Module:
        model = build_model(task, batches, seed)
        if run.weights:
            load_weights(model, read_weights(run.weights))
        return model.to(batches.device)

    model = build(old)
    other = model if old.network_settings == new.network_settings else build(new)
    learner = Learner(baseline, batches, seed)
    if run.wanted:
        calls: list[ModelCall] = []
        model.eval()
        for inputs, _ in learner.held_out_batches():
            calls.append(ModelCall(model, ((inputs.contiguous(),), {}), False, gradients=False))
            if len(calls) * len(inputs) >= run.wanted.items and len(calls) >= run.wanted.batches:
                break
        given = "its weights are given" if run.weights else None
        return Sample(model, model, calls[0], calls[1:], given)
    inputs, held_out = next(learner.training_batches())[0], next(learner.held_out_batches())[0]
    first = ModelCall(model, ((inputs.contiguous(),), {}), training=True)
    scoring = ModelCall(model, ((held_out[:2].contiguous(),), {}), training=False, gradients=False)
    return Sample(model, other, first, [scoring] if held_out.shape[1:] != inputs.shape[1:] else [])


def _train_one_step(learner: Learner, stacked: list[Learner]) -> None:
    if stacked:
        train_stack([learner, *stacked], steps=1)
        return
    inputs, targets = next(learner.training_batches())
    loss = cross_entropy(learner(inputs), targets)
    if not loss.requires_grad:
        raise InputError("The model's output has no gradient, so it cannot be trained.")
    loss.backward()


def _workers_a_gpu(learner: Learner) -> int:
    optimizer_bytes = 2 * learner.task.stack * sum(p.nbytes for p in learner.model.parameters())
    needed = 1.5 * (torch.cuda.max_memory_allocated() + optimizer_bytes) + _CONTEXT_BYTES
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info()
    return int(min(max(free // needed, 1), _MOST_WORKERS_A_GPU))


def _chance(batches: Batches) -> float:
    counts = sum(
        np.bincount(np.ravel(t), minlength=batches.classes)[: batches.classes]
        for t in batches.dataset.test.targets
    )
    share = float(np.max(counts) / np.sum(counts))
    return share / int(np.count_nonzero(counts)) if batches.segments else share


def _examples(batches: Batches) -> str:
    test = batches.dataset.test
    images = test.inputs[:EXAMPLES].astype(np.float32)
    images = 255 * (images - images.min()) / (np.ptp(images) or 1)
    arrays = (images, test.targets[:EXAMPLES])
    return pack(
        [thumbnail(*one) for kind in arrays for one in zip(kind, test.extents, strict=False)]
    )
