"""Trying an arm once before any seed is spent on it."""

import os
from dataclasses import replace

import numpy as np
import torch

from runner.analysis.errors import InputError
from runner.config.schema import Arm, LoopArm, ScriptTask
from runner.record.examples import EXAMPLES, pack, thumbnail
from runner.training.batches import Batches
from runner.training.checkpoints import read_weights
from runner.training.loop import Learner, cross_entropy
from runner.training.stack import train_stack
from runner.worker.orders import Checked
from runner.worker.warm import WarmWorker

_CONTEXT_BYTES = 700e6  # what CUDA itself takes in each process
_MOST_WORKERS_A_GPU = 4


def check_arm(arm: Arm, worker: WarmWorker) -> Checked:
    if isinstance(arm.task, ScriptTask) and not os.path.isfile(arm.task.path):
        raise InputError(f"task.path={arm.task.path} is not a file. Give the script's path.")
    on_gpu = worker.device(arm).type == "cuda"
    # What a script needs of a GPU's memory is unknown, so each gets one to itself.
    return Checked(worker.identify(arm, afresh=True), gpu_workers=_gpus(arm) if on_gpu else None)


def probe(arm: LoopArm, batches: Batches, checked: Checked) -> Checked:
    """One training step and one evaluation batch, to see the rewrites fire and the memory used."""
    device = batches.device
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    learner = Learner(arm, batches, 0, read_weights(arm.weights) if arm.weights else None)
    if arm.stack > 1 and not arm.weights:
        train_stack([learner, *(Learner(arm, batches, s) for s in range(1, arm.stack))], steps=1)
    elif not arm.weights:
        inputs, targets = next(learner.training_batches())
        loss = cross_entropy(learner(inputs), targets)
        if not loss.requires_grad:
            raise InputError("The model's output has no gradient, so it cannot be trained.")
        loss.backward()
    if arm.apply == "inference":
        learner = Learner(arm, batches, 0)  # only what fires in evaluation counts
    learner.model.eval()
    with torch.no_grad():
        learner(next(learner.held_out_batches())[0])
    return replace(
        checked,
        data=batches.dataset.describe(),
        chance=_chance(batches),
        examples=_examples(batches) if batches.segments else None,
        fired=learner.swaps.fired,
        warnings=learner.swaps.missed,
        gpu_workers=_gpus(arm) * _workers_a_gpu(learner) if device.type == "cuda" else None,
    )


def _gpus(arm: Arm) -> int:
    return 1 if ":" in arm.device else torch.cuda.device_count()


def _workers_a_gpu(learner: Learner) -> int:
    device = learner.batches.device
    optimizer_bytes = 2 * learner.arm.stack * sum(p.nbytes for p in learner.model.parameters())
    needed = 1.5 * (torch.cuda.max_memory_allocated(device) + optimizer_bytes) + _CONTEXT_BYTES
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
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
