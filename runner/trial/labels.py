"""Saying what a comparison is about, with no secret in it."""

from typing import Any

from runner.analysis.statistics.comparison import Labels
from runner.config.schema import Arm, ExternalArm, FolderData, ScriptTask
from runner.record.secrets import redact
from runner.trial.pairs import KeyedPair

_NETWORKS = {"unet": "UNet", "video": "video model"}


def labels_for(pair: KeyedPair, metric: str) -> Labels:
    return Labels(
        baseline=pair.baseline.identity.variant,
        variant=pair.variant.identity.variant,
        metric=metric,
        task=pair.variant.identity.task,
        subject=redact(_subject(pair)),
        settings=_settings(pair.planned.baseline) | pair.planned.swept,
        swept=tuple(pair.planned.swept),
    )


def _subject(pair: KeyedPair) -> str:
    arm = pair.planned.baseline
    shown = arm.flat() | arm.masked
    if isinstance(arm, ExternalArm):
        subject = shown["task.path" if isinstance(arm.task, ScriptTask) else "task.train"]
    else:
        model = (
            shown["model._target_"]
            if arm.users_model
            else f"the {arm.size} {_NETWORKS[arm.task.name]}"
        )
        data = (
            f"the data in {shown['data.root']}"
            if isinstance(arm.data, FolderData)
            else "synthetic data"
        )
        subject = f"{model} and {data}"
        if arm.weights:
            subject += f", with the weights in {shown['weights']}"
        elif arm.apply == "inference":
            subject += ", rewritten after training"
    swept = ", ".join(f"{key}={value}" for key, value in pair.planned.swept.items())
    return f"{subject} ({swept})" if swept else subject


def _settings(arm: Arm) -> dict[str, Any]:
    settings: dict[str, Any]
    if isinstance(arm, ExternalArm):
        keys, settings = ["task.path", "task.args", "task.train"], {}
    else:
        keys = [
            "data.root",
            *["model._target_"] * arm.users_model,
            *["weights"] * bool(arm.weights),
        ]
        settings = {"size": arm.size, "data": arm.data.name, "apply": arm.apply}
        settings |= {"stack": arm.stack, "train.steps": arm.train.steps}
    shown = arm.flat() | arm.masked
    return settings | {key: redact(shown[key]) for key in keys if key in shown}
