"""Composing one arm from Hydra's config."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, cast

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from hydra_plugins.seedtrial_sweeper import Sweep
from runner.analysis.errors import InputError, NotApplicableError, suggest
from runner.config.arguments import literal
from runner.config.schema import Arm, ExternalArm, LoopArm, Settings, flatten, parse
from runner.record import secrets

_FOR_ANY_TASK = ("task", "device", "threads", "timeout")
LOOP_SECTIONS = ("size", "data", "model", "train")
_LOOP_DEFAULTS = {"apply": "training", "weights": None, "stack": 1}
_KEYS = (*_FOR_ANY_TASK, *LOOP_SECTIONS, *_LOOP_DEFAULTS)
_SET_BY_VARIANTS = ("task", "data", "model", "train")
_IN_A_VARIANT = ("description", "rewrites", "args")
_FROM_ENVIRONMENT = re.compile(r"(?<!\\)\$\{\s*oc\.env\s*:[\s'\"\\]*(\w*)(?:[^{}]|\{[^{}]*\})*\}")


def compose(sweep: Sweep, overrides: Sequence[str], variant: str) -> DictConfig:
    return sweep.context.config_loader.load_configuration(
        sweep.config.hydra.job.config_name,
        [*overrides, f"variant={literal(variant)}"],
        RunMode.RUN,
        from_shell=False,
    )


def own_task(config: DictConfig) -> str | None:
    """The task that the composed variant names as its own."""
    task = (config.get("variant") or {}).get("task")
    return task if isinstance(task, str) else None


def build_arm(config: DictConfig, name: str) -> Arm:
    """The arm for a composed config, with the keys that its variant sets applied."""
    tree = cast(dict[str, Any], OmegaConf.to_container(config))
    del tree["hydra"]
    variant = tree.pop("variant", None) or {}
    if not isinstance(variant, dict):
        raise InputError(f"variant={name}: its file must hold keys such as rewrites, not a list.")
    # A variant file under "# @package _global_" leaves its keys at the top level.
    variant |= {key: tree.pop(key) for key in _IN_A_VARIANT if key in tree}
    for key in tree.keys() - {*_KEYS, *Settings.model_fields, "seed"}:
        raise InputError(f"There is no setting {key}. {suggest(key, tree.keys() - {key})}")
    for key in variant.keys() - {*_IN_A_VARIANT, *_SET_BY_VARIANTS}:
        known = _IN_A_VARIANT + _SET_BY_VARIANTS
        raise InputError(f"variant={name} has an unknown key, {key}. {suggest(str(key), known)}")
    if own_task(config):
        del variant["task"]
    task = config.task.name
    external = task in ("script", "function")
    if variant.get("args") and task != "script":
        raise NotApplicableError(f"variant={name} adds args, which only task=script takes.")
    for key in _SET_BY_VARIANTS:
        changes = variant.pop(key, {})
        if not isinstance(changes, dict):
            raise InputError(f"variant={name}: {key} must hold keys and values, not {changes!r}.")
        if changes and external and key != "task":
            raise NotApplicableError(f"variant={name} sets {key}, which task={task} does not use.")
        if changes:
            old = tree.get(key, {})
            if changes.get("_target_", old.get("_target_")) != old.get("_target_"):
                old = {}  # another network takes other arguments
            tree[key] = OmegaConf.to_container(OmegaConf.merge(old, changes))
    tree["variant"] = {key: v for key, v in variant.items() if v is not None} | {"name": name}
    if tree["weights"] is not None:
        tree["apply"] = "inference"
    for key, default in _LOOP_DEFAULTS.items():
        if external and tree[key] != default:
            raise InputError(
                f"{key}={tree[key]} cannot work with task={task}, which does its own training. Use "
                "task=unet or task=video with model._target_, or try your evaluation script."
            )
    return _checked(tree, name, external=external)


def _checked(tree: dict[str, Any], name: str, *, external: bool) -> Arm:
    keys = (*(_FOR_ANY_TASK if external else _KEYS), "variant")
    used = str([tree.get(key) for key in keys])
    secrets.hide(os.environ.get(variable, "") for variable in _FROM_ENVIRONMENT.findall(used))
    values = _resolve(tree, keys)
    shown = {
        key: secrets.without_passwords(text) for key, text in flatten(_resolve(_mask(tree), keys))
    }
    masked = {
        key: shown.get(key, "<env>") for key, text in flatten(values) if shown.get(key) != text
    }
    try:
        values["masked"] = masked
        return parse(ExternalArm, values, masked) if external else parse(LoopArm, values, masked)
    except InputError as error:
        if str(error).startswith(("variant.", "There is no setting variant.")):
            raise InputError(f"variant={name}: {error}") from None
        raise


def _resolve(tree: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    config = OmegaConf.create(dict(tree))
    values = {}
    for key in keys:
        if key in config:
            node = config.size.name if key == "size" else config[key]
            is_section = OmegaConf.is_config(node)
            values[key] = OmegaConf.to_container(node, resolve=True) if is_section else node
    return values


def _mask(node: Any) -> Any:
    """The same tree with each use of an environment variable replaced by its name."""
    if isinstance(node, dict):
        return {key: _mask(value) for key, value in node.items()}
    if isinstance(node, list):
        return [_mask(value) for value in node]
    if not isinstance(node, str):
        return node
    masked = _FROM_ENVIRONMENT.sub(r"<env \1>", node)
    return "<env>" if masked != node and "${oc.decode" in node else masked
