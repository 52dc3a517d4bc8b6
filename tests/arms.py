"""Arms and their data, for tests below the level of a trial."""

import functools

import torch

from runner.config.plan import plan_for
from runner.config.sweep import BUILT_IN
from runner.tasks.builtin.data import synthetic
from runner.tasks.builtin.training.batches import Batches
from runner.tasks.builtin.training.loop import Learner, configure, train
from runner.tasks.builtin.training.scoring import predict, score

VARIANTS = sorted({path.stem for path in BUILT_IN.glob("variant/*.yaml")} - {"baseline"})
ONLY_ON = dict.fromkeys(("chained_interp", "compiler_port", "matmul_interp"), "unet")
ONLY_ON |= dict.fromkeys(("clip_batched", "clip_misordered"), "video")
EVERY_CASE = [
    (task, variant)
    for task in ("unet", "video")
    for variant in VARIANTS
    if ONLY_ON.get(variant, task) == task
]


@functools.cache
def pair(task, variant, *settings):
    small = ["train.steps=3", "train.batch_size=4", "train.crop=16"]
    return plan_for([f"task={task}", f"variant={variant}", *small, *settings]).pairs[0]


@functools.cache
def batches(task, device="cpu"):
    generate = synthetic.shapes if task == "unet" else synthetic.motions
    return Batches(generate(12, 8, 24), torch.device(device))


def run(arm, seed, device="cpu"):
    torch.set_num_threads(1)
    configure()
    learner = Learner(arm, batches(arm.task.name, device), seed)
    losses = train(learner)
    return score(learner, predict(learner), losses)
