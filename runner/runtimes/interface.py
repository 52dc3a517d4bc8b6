"""The Runtime interface, and Engine, which is all that a new runtime has to provide."""

import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from runner.analysis.errors import InputError
from runner.analysis.notes import Note
from runner.analysis.outputs.inside import Inside
from runner.analysis.tensors.distances import Array
from runner.cache.recording import unrecorded
from runner.telemetry import turn_off_telemetry

Forward = Callable[..., Any]
"""Calls the model in PyTorch, with the arm's rewrites in force."""
Tensors = Mapping[str, Tensor]


class Runtime(ABC):
    shows_layers: ClassVar[bool] = False
    """Whether the model's modules are still called one by one."""

    @property
    def notes(self) -> Sequence[Note]:
        """For the verdict, on the calls so far."""
        return ()

    def prepare(self, model: nn.Module) -> None:  # noqa: B027
        """Called once for each model, before its first call."""

    @abstractmethod
    def __call__(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        """What the model returns, in the form and dtypes that PyTorch would give.

        Raises `InputError` if it cannot run the model. It never falls back on PyTorch unsaid.
        """

    def look_inside(
        self, model: nn.Module, forward: Forward, args: Any, kwargs: Any
    ) -> Inside | None:
        """Where this call parts from PyTorch's, in a runtime that calls no modules."""
        return None


class Engine(ABC):
    """A model that another runtime has loaded."""

    title: ClassVar[str]
    """The runtime's name."""
    name: str = "the exported model"
    inputs: Mapping[str, Sequence[int | None]]
    """Their shapes, as far as they are known. None is a size that may vary."""
    outputs: Sequence[str] = ()
    """Their names, if they have any."""
    has_input_names = True
    onnx_file: Path | None = None
    """If it is an ONNX file in ONNX Runtime, whose nodes can be run one by one."""
    float_file: Path | None = None
    """The file that this one was quantized from, if that is known."""
    eps: float = 0.0
    """That of its weights, if they are known to be stored in a narrow dtype."""
    notes: Sequence[Note] = ()

    @abstractmethod
    def compute(self, inputs: Tensors) -> Sequence[Any]:
        """Tensors or arrays. The inputs are contiguous, on the CPU, and in the order above."""

    def values(self, inputs: Tensors) -> Sequence[tuple[int, Array]]:
        """A `glimpse` of each value that it computes on the way, if the runtime exposes those."""
        return ()


def glimpse(value: Array) -> tuple[int, Array]:
    """Its size, and an even sample of it."""
    return value.size, value.reshape(-1)[:: value.size >> 14 | 1].copy()


def imported(module: str, packages: str) -> Any:
    turn_off_telemetry()
    try:
        with unrecorded():
            return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This variant needs {error.name or module} in the Python that runs the model: "
            f"{sys.executable} -m pip install {packages}"
        ) from None
