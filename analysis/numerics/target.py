"""Which ops a compiler or device can run, as a short YAML file says."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from ..errors import InputError, suggest

if TYPE_CHECKING:
    from .ops import Lowering, Ops

_KEYS = ("supported", "unsupported", "name", "description")


@dataclass(frozen=True)
class Target:
    supported: tuple[str, ...] | None = None
    unsupported: tuple[str, ...] = ()

    def offenders(self, lowering: "Lowering") -> "Ops":
        """A forbidden op counts even if it would be decomposed: not every importer does that."""
        everything = lowering.written | lowering.core
        found = {op: places for op, places in everything.items() if _listed(op, self.unsupported)}
        if self.supported is not None:
            found |= {
                op: places
                for op, places in lowering.core.items()
                if not _listed(op, self.supported)
            }
        return dict(sorted(found.items()))


def read_target(path: Path) -> Target:
    try:
        content = yaml.load(path.read_bytes(), _EachKeyOnce)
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
        if key.lower() in _KEYS[:2]:
            names = names.replace(",", " ").split() if isinstance(names, str) else names
            if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
                raise InputError(f"--target {path}: {key} must be a list of op names.")
            lists[key.lower()] = tuple(map(_full_name, names))
    if not any(lists.values()):
        raise InputError(f"--target {path} lists no ops under supported: or unsupported:.")
    _refuse_unknown(lists.get("unsupported", ()), path)
    return Target(lists.get("supported") or None, lists.get("unsupported", ()))


class _EachKeyOnce(yaml.BaseLoader):
    """YAML would let a second `unsupported:` silently replace the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[str, object]:  # type: ignore[override]
        keys = [str(key.value).lower() for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{repeated[0]} is given twice")
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


def _full_name(name: str) -> str:
    """sqrt, aten::sqrt and torch.ops.aten.sqrt are all aten.sqrt."""
    name = re.sub(r"^torch\.(ops\.)?", "", name.strip()).replace("::", ".")
    overload = re.fullmatch(r"\w+\.(default|vec|dim\w*|Tensor\w*|Scalar\w*|int)", name)
    return name if "." in name and not overload else f"aten.{name}"


def _listed(op: str, names: Sequence[str]) -> bool:
    spellings = op.lower(), op.lower().rpartition(".")[0]
    return any(fnmatchcase(spelling, name.lower()) for name in names for spelling in spellings)


def _refuse_unknown(names: Sequence[str], path: Path) -> None:
    """A misspelt op would never be found, and so the check would always pass."""
    import torch

    known = {op.replace("::", ".") for op in torch._C._dispatch_get_all_op_names()}
    known = {op if op.count(".") > 1 else f"{op}.default" for op in known}
    for name in names:
        if name.startswith("aten.") and not any(_listed(op, [name]) for op in known):
            packets = {op.rpartition(".")[0] for op in known if op.startswith("aten.")}
            raise InputError(f"--target {path}: torch has no op {name}. {suggest(name, packets)}")
