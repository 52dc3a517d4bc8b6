"""Composing one arm from Hydra's config."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, cast

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from hydra_plugins.seedtrial_sweeper import Sweep
from runner import secrets
from runner.analysis.errors import InputError, suggest
from runner.changes import CHANGES, Tree, Variant
from runner.config.arguments import literal
from runner.config.settings import Settings
from runner.modes import Mode
from runner.rewriting import catalogue
from runner.settings import SectionT, flatten, parse
from runner.tasks.interface import Arm, Resources, Task
from runner.tasks.registry import task_kinds

_IN_A_VARIANT = ("description", *(key for change in CHANGES for key in change.keys))
_ONLY_IN_A_VARIANT = ("description", *(key for change in CHANGES for key in change.model_fields))
_USUAL = {"apply": "training", "weights": None, "stack": 1}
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


def task_sections() -> set[str]:
    """The top-level keys that some kind of task reads."""
    return {section for kind in task_kinds().values() for section in kind.sections}


def build_arm(config: DictConfig, name: str, added: Tree) -> Arm:
    """The arm for a composed config, with its variant's changes applied, and those `added`."""
    tree = cast(Tree, OmegaConf.to_container(config))
    del tree["hydra"]
    variant = tree.pop("variant", None) or {}
    if not isinstance(variant, dict):
        raise InputError(f"variant={name}: its file must hold keys such as rewrites, not a list.")
    # A variant file under "# @package _global_" leaves its keys at the top level.
    variant |= {key: tree.pop(key) for key in _ONLY_IN_A_VARIANT if key in tree}
    known = (*Settings.model_fields, *Resources.model_fields, *Mode.model_fields, *task_sections())
    for key in tree.keys() - {*known, "task", "seed"}:
        raise InputError(f"There is no setting {key}. {suggest(key, tree.keys() - {key})}")
    for key in variant.keys() - {*_IN_A_VARIANT, *catalogue.KEYS}:
        raise InputError(
            f"variant={name} has an unknown key, {key}. {suggest(str(key), _IN_A_VARIANT)}"
        )
    if own_task(config):
        del variant["task"]
    kind = _kind_of(tree)
    for key, value in added.items():
        variant[key] = [*(variant.get(key) or []), *value] if isinstance(value, list) else value
    read = {*kind.sections, *map(kind.config_key, kind.model_fields)}
    for change in CHANGES:
        try:
            change.configure(variant, tree, read)
        except InputError as error:
            if not change.keys:  # it is from a flag, and not from the variant's file
                raise
            raise type(error)(f"variant={name} {error}") from None
    tree["variant"] = {k: variant[k] for k in _ONLY_IN_A_VARIANT if variant.get(k) is not None}
    for key, usual in _USUAL.items():
        followed = kind.can_evaluate if key in Mode.model_fields else key in kind.sections
        if tree[key] not in (usual, "evaluation") and not followed:
            raise InputError(
                f"{key}={tree[key]} cannot work with task={tree['task']['name']}, which does its "
                "own training. Use task=unet or task=video with model._target_, or give your "
                "evaluation script to seedtrial evaluate."
            )
    return _typed(tree, name, _kind_of(tree))


def _kind_of(tree: Tree) -> type[Task]:
    name, kinds = str(tree["task"].get("name")), task_kinds()
    if name not in kinds:
        raise InputError(f"task.name={name} is no kind of task. {suggest(name, kinds)}")
    return kinds[name]


def _typed(tree: Tree, name: str, kind: type[Task]) -> Arm:
    keys = ("task", "variant", *Resources.model_fields, *Mode.model_fields, *kind.sections)
    used = str([tree.get(key) for key in keys])
    secrets.hide(os.environ.get(variable, "") for variable in _FROM_ENVIRONMENT.findall(used))
    values = _resolve(tree, keys)
    shown = {
        key: secrets.without_passwords(text) for key, text in flatten(_resolve(_mask(tree), keys))
    }
    masked = {
        key: shown.get(key, "<env>") for key, text in flatten(values) if shown.get(key) != text
    }

    def section(part: type[SectionT], given: Tree, prefix: str = "") -> SectionT:
        own = {key: value for key, value in given.items() if key in part.model_fields}
        return parse(part, own, masked, lambda key: prefix + key)

    try:
        changes = tuple(section(change, values["variant"], "variant.") for change in CHANGES)
    except InputError as error:
        raise InputError(f"variant={name}: {error}") from None
    for key in values["task"].keys() & set(kind.sections):
        raise InputError(f"There is no setting task.{key}. Did you mean {key}?")
    settings = values["task"] | {key: values[key] for key in kind.sections if key in values}
    return Arm(
        task=parse(kind, settings, masked, kind.config_key),
        variant=Variant(name, changes),
        mode=section(Mode, values),
        resources=section(Resources, values),
        masked=masked,
    )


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
