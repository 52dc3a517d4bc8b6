"""A module's place in a model, and whether a rewrite's `where` or `except` names it."""

import functools
from fnmatch import fnmatchcase

from torch import nn

from runner.analysis.numerics.difference import ROOT
from runner.analysis.tensors.torch_internals import name_as_written

_NAMES = "_seedtrial_names"


class Place(str):
    """A module's name in the model that is running.

    A pattern may know it by another: the name that it had where the pattern first matched, before
    the model was copied or wrapped.
    """

    known_as: dict[str, str]

    @classmethod
    def of(cls, module: nn.Module, name: str) -> "Place":
        place = cls(name_as_written(name) or ROOT)
        place.known_as = names_of(module)
        return place


def names_of(module: nn.Module) -> dict[str, str]:
    """By pattern. They are plain data on the module, so that its copies have them too."""
    return vars(module).get(_NAMES, {})  # type: ignore[no-any-return]


def set_names(module: nn.Module, names: dict[str, str]) -> None:
    if names:
        vars(module)[_NAMES] = names


def is_named(place: str, pattern: str) -> bool:
    """For `except`: whether the pattern names this very module."""
    return fnmatchcase(getattr(place, "known_as", {}).get(pattern, place), pattern)


def is_within(place: str, pattern: str) -> bool:
    """For `where`: whether the pattern names this module, or one that holds it."""
    return _is_within(getattr(place, "known_as", {}).get(pattern, place), pattern)


@functools.lru_cache(1 << 16)
def _is_within(name: str, pattern: str) -> bool:
    holder = name.rpartition(".")[0]
    return fnmatchcase(name, pattern) or (bool(holder) and _is_within(holder, pattern))
