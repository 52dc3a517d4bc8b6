"""The Runtime interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from torch import nn

Forward = Callable[..., Any]
"""Calls the model in PyTorch, with the arm's rewrites in force."""


class Runtime(ABC):
    shows_layers: ClassVar[bool] = False
    """Whether the model's modules are still called one by one."""

    def prepare(self, model: nn.Module) -> None:  # noqa: B027
        """Called once for each model, before its first call."""

    @abstractmethod
    def __call__(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        """What the model returns, in the form and dtypes that PyTorch would give.

        Raises `InputError` if it cannot run the model. It never falls back on PyTorch unsaid.
        """
