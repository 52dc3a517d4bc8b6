"""Getting hold of an arm's model and batch, wherever they live."""

import tempfile
from pathlib import Path
from typing import Any

from torch import nn

from runner.analysis.errors import InputError
from runner.config.schema import Arm, ExternalArm, LoopArm
from runner.external import client
from runner.inspection.models import inspect_models
from runner.training.batches import Batches
from runner.training.checkpoints import load_weights, read_weights
from runner.training.loop import Learner
from runner.training.network import build_model
from runner.worker.orders import Inspection
from runner.worker.warm import WarmWorker


def inspect_arms(order: Inspection, worker: WarmWorker) -> dict[str, Any]:
    baseline, variant = order.baseline, order.variant
    if isinstance(variant, ExternalArm):
        return _at_first_forward(order, variant, worker)
    assert isinstance(baseline, LoopArm)
    if (baseline.data, baseline.train.crop) != (variant.data, variant.train.crop):
        raise InputError(
            f"{order.inquiry.kind} needs both arms on one batch, but the variant changes the data."
        )
    batches = worker.batches(baseline)

    def run() -> dict[str, Any]:
        old = _model(baseline, batches, order.seed)
        new = (
            old if _network(baseline) == _network(variant) else _model(variant, batches, order.seed)
        )
        inputs, _ = next(Learner(baseline, batches, order.seed).training_batches())
        return inspect_models(order.inquiry, (old, new), ((inputs.contiguous(),), {}))

    return worker.call(variant, run)[0]


def _model(arm: LoopArm, batches: Batches, seed: int) -> nn.Module:
    model = build_model(arm, batches, seed)
    if arm.weights:
        load_weights(model, read_weights(arm.weights))
    return model.to(batches.device)


def _network(arm: LoopArm) -> object:
    return arm.model, arm.train.stream, arm.train.ulp_noise


def _at_first_forward(order: Inspection, arm: ExternalArm, worker: WarmWorker) -> dict[str, Any]:
    if _command(order.baseline) != _command(arm):
        raise InputError(
            f"{order.inquiry.kind} cannot compare variant={arm.variant.name}, which changes the "
            "script's args: the two models would live in different processes. Write it as "
            "rewrites, or as a pair file."
        )
    with tempfile.TemporaryDirectory() as folder:
        request = client.request(arm, order.seed, Path(folder), Path(folder), worker.context)
        ended = worker.server.run(
            request.model_copy(update={"inquiry": order.inquiry}), worker.device(arm)
        )
    client.raise_if_failed(ended, arm)
    if ended.reply.inspection is None:
        raise InputError(f"The {arm.task.name} never called a torch module with parameters.")
    return ended.reply.inspection


def _command(arm: Arm) -> object:
    return arm.task, arm.variant.args
