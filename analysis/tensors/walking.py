"""Walking the nested values that a model is given and returns.

Tuples, lists, mappings, named tuples and dataclasses are opened, and so is any type that is
registered with torch's pytree, such as a Hugging Face output. Anything else is a leaf.
"""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from .torch_internals import pytree_nodes

_SCALARS = frozenset({bool, int, float, str, type(None)})
_NEVER_OPENED = Tensor, np.ndarray, str, type, Number


class Step(NamedTuple):
    """From a container to one of its parts. A named tuple's part has both a number and a name."""

    key: Any
    """Its number in a sequence, its key in a mapping, or the name of its attribute."""
    name: str | None = None
    is_attribute: bool = False
    """It is an object's attribute, and no declared field."""


Path = tuple[Step, ...]


class _Container(NamedTuple):
    steps: Iterable[Step]
    parts: list[Any]
    rebuild: Callable[[list[Any]], Any]


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    _collect((value,), found, ())
    return found


def leaves_with_paths(
    value: Any, *, objects: bool = False, skip: Callable[[Path, Any], bool] | None = None
) -> Iterator[tuple[Path, Any]]:
    """With `objects`, any object's attributes are walked too. `skip` leaves out a part, whole."""

    def walk(part: Any, path: Path, above: tuple[int, ...]) -> Iterator[tuple[Path, Any]]:
        if id(part) in above or (skip and skip(path, part)):
            return
        if (container := _opened(part, objects=objects)) is None:
            yield path, part
            return
        for step, inner in zip(container.steps, container.parts, strict=True):
            yield from walk(inner, (*path, step), (*above, id(part)))

    return walk(value, (), ())


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """The same structure in new containers, with `change` made to each leaf in order."""

    def mapped(part: Any, above: tuple[int, ...]) -> Any:
        if id(part) in above:
            return part
        if (container := _opened(part)) is None:
            return change(part)
        return container.rebuild([mapped(inner, (*above, id(part))) for inner in container.parts])

    return mapped(value, ())


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, value)


def with_tensors(value: Any, tensors: Iterable[Any]) -> Any:
    """The same structure, with these in place of its tensors."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), value)


def tensors_by_name(value: Any, unnamed: str) -> dict[str, Tensor]:
    """Each tensor in order, under its key, or else under `unnamed` and a number."""
    found: dict[str, Tensor] = {}
    for path, leaf in leaves_with_paths(value):
        if isinstance(leaf, Tensor):
            key = (path[-1].name or "") if path else ""
            numbered = f"{unnamed}_{len(found)}" if found else unnamed
            found[key if key.isidentifier() and key not in found else numbered] = leaf
    return found


def _collect(parts: Iterable[Any], found: list[Any], above: tuple[int, ...]) -> None:
    """Quick for the builtin containers, since it runs at each call of a model."""
    for part in parts:
        kind = type(part)
        if kind in _SCALARS or isinstance(part, Tensor):
            found.append(part)
        elif id(part) in above:
            continue
        elif kind is tuple or kind is list or kind is dict:
            _collect(part.values() if kind is dict else part, found, (*above, id(part)))
        elif container := _opened(part):
            _collect(container.parts, found, (*above, id(part)))
        else:
            found.append(part)


def _opened(value: Any, *, objects: bool = False) -> _Container | None:
    """None for a leaf."""
    if type(value) in _SCALARS or isinstance(value, _NEVER_OPENED):
        return None
    if isinstance(value, tuple | list):
        names = getattr(value, "_fields", None) or [None] * len(value)
        steps = map(Step, range(len(value)), names)
        return _Container(steps, list(value), lambda parts: _sequence_like(value, parts))
    try:
        if type(value) in pytree_nodes():
            return _registered(value)
        if isinstance(value, Mapping) and not isinstance(value, nn.Module):
            return _named(dict(value.items()), lambda items: _mapping_like(value, items))
    except Exception:  # such as a config that raises for a value that is not set
        return None
    is_record = dataclasses.is_dataclass(value) and not callable(value)
    if is_record or (objects and hasattr(value, "__dict__")):
        fields = [field.name for field in dataclasses.fields(value)] if is_record else []
        attributes = {name: getattr(value, name) for name in fields if hasattr(value, name)}
        attributes |= getattr(value, "__dict__", {})
        found = _named(attributes, lambda changed: _object_like(value, changed))
        return found._replace(steps=(Step(key, key, key not in fields) for key in attributes))
    return None


def _named(items: dict[Any, Any], rebuild: Callable[[dict[Any, Any]], Any]) -> _Container:
    steps = (Step(key, str(key)) for key in items)
    return _Container(
        steps, list(items.values()), lambda parts: rebuild(dict(zip(items, parts, strict=True)))
    )


def _registered(value: Any) -> _Container:
    node = pytree_nodes()[type(value)]
    parts, context = node.flatten_fn(value)
    parts = list(parts)
    steps = [Step(number) for number in range(len(parts))]
    if isinstance(value, Mapping) and len(value) == len(parts):
        steps = [Step(key, str(key)) for key in value]
    elif with_keys := getattr(node, "flatten_with_keys_fn", None):
        for number, (entry, _) in enumerate(with_keys(value)[0]):
            if (key := getattr(entry, "key", getattr(entry, "name", None))) is not None:
                steps[number] = Step(key, str(key))
    return _Container(steps, parts, lambda changed: node.unflatten_fn(changed, context))


def _sequence_like(old: Any, parts: list[Any]) -> Any:
    """A subclass's own constructor may take other arguments, so it is not called."""
    if isinstance(old, list):
        new = copy.copy(old)
        new[:] = parts
        return new
    try:
        rebuilt = tuple.__new__(type(old), parts)
    except TypeError:  # one of torch's own, such as a Size or what `max` returns
        return type(old)(parts)
    getattr(rebuilt, "__dict__", {}).update(getattr(old, "__dict__", {}))
    return rebuilt


def _mapping_like(old: Any, items: dict[Any, Any]) -> Any:
    changed = {key: part for key, part in items.items() if part is not old[key]}
    if not isinstance(old, dict | UserDict):  # a shallow copy of it may share its store
        return type(old)(items) if changed else old
    new = copy.copy(old)
    if getattr(old, "__dict__", None) is old:  # its keys are its attributes
        object.__setattr__(new, "__dict__", new)
    for key, part in changed.items():
        new[key] = part
    return new


def _object_like(old: Any, attributes: dict[str, Any]) -> Any:
    new = copy.copy(old)
    for name, part in attributes.items():
        object.__setattr__(new, name, part)  # it may be frozen
    return new
