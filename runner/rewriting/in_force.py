"""Which swaps are in force in this thread, and what they are in the midst of."""

import threading
from typing import TYPE_CHECKING, ClassVar, cast

from torch.overrides import TorchFunctionMode

from runner.analysis.tensors.torch_internals import mode_stack
from runner.rewriting.calling import CallArguments
from runner.rewriting.places import Place
from runner.rewriting.resolved import Swap
from runner.rewriting.spellings import Function

if TYPE_CHECKING:
    from runner.rewriting.swaps import Swaps

OUTSIDE = "(outside the model)"


class SwapMode(TorchFunctionMode):
    """Marks a `Swaps` among torch's modes."""

    everywhere: ClassVar["Swaps | None"] = None
    """Its losses and plain Python functions are swapped outside the model too."""


class _Running(threading.local):
    def __init__(self) -> None:
        self.swaps: list[Swap] = []
        """Those whose replacement is running. It may call the original."""
        self.passed: dict[Function, CallArguments] = {}
        """What the caller passed to a torch function, before torch filled in the defaults."""
        self.entered: list[Function] = []
        self.inside: list[Swaps | None] = []
        """For each open `with swaps:`, those swaps, or None if they are among torch's modes."""
        self.in_replacement = False
        """That of a torch function is running, with the mode on again."""
        self.recomputing: list[Place] | None = None


running = _Running()


def active() -> "Swaps | None":
    for swaps in (*running.inside, *mode_stack()):
        if isinstance(swaps, SwapMode):
            return cast("Swaps", swaps)
    return None


def current() -> "Swaps | None":
    return active() or SwapMode.everywhere


def inside_the_model() -> bool:
    return bool(running.inside)


def recomputing() -> bool:
    return running.recomputing is not None
