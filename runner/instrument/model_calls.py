"""Real calls of a model, as a task hands them to `diff`, `ops`, `blame` and `port`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from runner.analysis.coverage import Coverage
from runner.analysis.errors import listed

if TYPE_CHECKING:
    import torch
    from torch import nn

Batch = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and keyword arguments of a forward pass."""


@dataclass(frozen=True)
class ModelCall:
    model: "nn.Module"
    batch: Batch
    training: bool
    gradients: bool = True
    autocast: "torch.dtype | None" = None
    part: str = ""
    """The module inside the model that was called, if not the whole."""
    method: str = ""
    """The method that was called, if not the module itself."""

    @property
    def name(self) -> str:
        return type(self.model).__name__ + (f".{self.method}" if self.method else "")


@dataclass(frozen=True)
class Sample:
    """Each arm's model before any rewrite: one object, unless their settings differ."""

    baseline: "nn.Module"
    variant: "nn.Module"
    first: ModelCall
    """Of the baseline's model."""
    later: Sequence[ModelCall] = ()
    """With other shapes or arguments, or of other models."""
    never_trained: str | None = None
    """The grounds for saying so. They complete "because ..."."""
    differentiates_twice: bool = False
    ranks: int = 1
    """How many the run has."""
    is_replayed: bool = False
    """The calls only warmed up for a CUDA graph, so their inputs may be any values."""
    rank: int = 0
    """Whose calls these are."""
    uncalled: Sequence[str] = ()
    """The classes of other models that the code has built, and had not called by then."""

    @property
    def one_call_a_model(self) -> list[ModelCall]:
        """And one of each method that was called by itself."""
        first: dict[object, ModelCall] = {}
        for call in (self.first, *self.later):
            first.setdefault((call.model, call.method), call)
        return list(first.values())

    @property
    def coverage(self) -> Coverage:
        names = listed(list(dict.fromkeys(c.name for c in self.one_call_a_model)), 3)
        count = 1 + len(self.later)
        unseen = tuple(f"{name}, which the code had not called by then" for name in self.uncalled)
        return Coverage((f"{count} early call{'s' * (count > 1)} of {names}",), (), unseen)

    @property
    def batch(self) -> Batch:
        return self.first.batch


@dataclass(frozen=True)
class Wanted:
    items: int
    batches: int = 1
    methods: bool = True
    """A method such as `decode` is one call, and not the calls of its layers."""
