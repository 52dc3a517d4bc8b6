"""The events that the tap sends, and the class that hears them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from runner.instrument.spec import RunSpec

if TYPE_CHECKING:
    from runner.instrument.tap import Tap


@dataclass(frozen=True)
class Call:
    """One call of a model, or of a part of one, from outside every model."""

    module: nn.Module
    """What runs: the module that the script called, or its replacement."""
    model: nn.Module
    """The whole model that it is, or is part of."""
    part: str
    """Its name in that model. Empty for the whole."""
    name: str
    """Of the model and the part. It is the same in both arms."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: Sequence[Tensor]
    """The ordinary tensors among the arguments."""
    method: str = ""
    """The method that was called, if not the module itself."""
    is_split: bool = False
    """Replicas compute it, on several GPUs at once."""


class Observer:
    """Hears what one process of a run does. The base class ignores every event.

    Events come with function modes off, so that no observer sees another's ops. An observer must
    leave the script's values, objects and random state as they are.
    """

    def __init__(self, tap: "Tap") -> None:
        self.tap, self.spec = tap, tap.spec
        self.start()

    @classmethod
    def is_wanted(cls, spec: RunSpec) -> bool:
        """By default in every run that goes on to its end."""
        return not (spec.sampling or spec.lockstep)

    def start(self) -> None:
        """The script has imported torch."""

    def new_model(self, model: nn.Module, weights_before_swaps: set[Tensor]) -> None:
        """It is about to be called for the first time, and has its module swaps."""

    def before_call(self, call: Call) -> None:
        """`tap.calls` counts this one already."""

    def around_call(self, call: Call, compute: Callable[..., Any]) -> Any:
        """Must return `compute()`. Here modes are on, and the first observer is the outermost.

        The innermost may give `compute` other arguments and keyword arguments.
        """
        return compute()

    def after_call(self, call: Call, outputs: Sequence[Tensor]) -> None:
        """With the ordinary tensors in what it returned."""

    def before_scaling(self, losses: Sequence[Tensor]) -> None:
        """A gradient scaler is about to multiply these."""

    def before_backward(self, roots: Sequence[Tensor], *, keeps_graph: bool) -> None:
        """`tap.steps` counts this pass already. With `keeps_graph`, it can be differentiated."""

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """The optimizer is about to change the weights."""

    def after_capture(self) -> None:
        """A model has been captured in a CUDA graph. No event is sent for that call or a replay."""

    def forked(self) -> None:
        """This is a new process, such as a data loader's worker."""

    def at_exit(self) -> None:
        """The script has ended. The last report comes next."""

    def report(self, *, ended: bool) -> dict[str, Any]:
        """Fields for the process's report, as JSON can hold them. They are stored with the result.

        It is asked again and again, since the process may be killed.
        """
        return {}
