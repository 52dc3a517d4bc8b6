"""Reading the YAML file that says which ops a target can run."""

import re
from collections.abc import Sequence
from pathlib import Path

import yaml

from ..errors import InputError, suggest
from ..yaml_files import load_yaml
from .target import SCALE, OpRule, Target, is_named, read_rule

_KEYS = ("supported", "unsupported", "whole", "name", "description")


def read_target(path: Path) -> Target:
    try:
        content = load_yaml(path.read_bytes(), as_text=True)
    except OSError as error:
        raise InputError(f"--target {path} cannot be read: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise InputError(
            f"--target {path} is not valid YAML: {' '.join(str(error).split())}"
        ) from None
    if not isinstance(content, dict):
        raise InputError(
            f"--target {path} must put its list of ops under supported: or unsupported:."
        )
    lists = {}
    for key, names in content.items():
        if key.lower() not in _KEYS:
            raise InputError(f"--target {path} has an unknown key, {key}. {suggest(key, _KEYS)}")
        if key.lower() in _KEYS[:3]:
            if isinstance(names, str):
                names = (
                    re.split(r"\s*,\s*" if " if " in names else r"[\s,]+", names.strip(", \n"))
                    if names
                    else []
                )
            if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
                raise InputError(
                    f"--target {path}: {key} must be a list of names, such as gelu, or max_pool2d "
                    "if padding > 0."
                )
            lists[key.lower()] = names
    if not (lists.get("supported") or lists.get("unsupported")):
        raise InputError(f"--target {path} lists no ops under supported: or unsupported:.")
    supported, unsupported = (_rules(lists.get(key, ()), path) for key in _KEYS[:2])
    target = Target(supported or None, unsupported, tuple(lists.get("whole", ())))
    _refuse_unknown(target, path)
    return target


def _rules(names: Sequence[str], path: Path) -> tuple[OpRule, ...]:
    try:
        return tuple(map(read_rule, names))
    except InputError as error:
        raise InputError(f"--target {path}: {error}") from None


def _refuse_unknown(target: Target, path: Path) -> None:
    """A misspelt op or argument would never be found, and so the check would always pass."""
    from ..tensors.torch_internals import all_schemas

    arguments: dict[str, set[str]] = {}
    for schema in all_schemas():
        op = f"{schema.name.replace('::', '.')}.{schema.overload_name or 'default'}"
        arguments[op] = {one.name for one in schema.arguments if "Tensor" not in str(one.type)}
        arguments[op] |= {SCALE} if "upsample" in op else set()
    for rule in (*target.unsupported, *(r for r in target.supported or () if r.conditions)):
        named = [op for op in arguments if is_named(op, rule.op)]
        if rule.op.startswith("aten.") and not named:
            packets = {op.rpartition(".")[0] for op in arguments if op.startswith("aten.")}
            raise InputError(
                f"--target {path}: torch has no op {rule.op}. {suggest(rule.op, packets)}"
            )
        known = {name for op in named for name in arguments[op]}
        for name in (name for name, _, _ in rule.conditions if name not in known):
            raise InputError(
                f"--target {path}: {rule.op} has no option {name}. {suggest(name, known)}"
            )
