"""What one rank of an arm did in one step. Weights and buffers go by their numbers."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

Settings = dict[str, Any]
RandomState = dict[str, bytes]
"""Of torch's generators, by the kind of device."""


class ModuleRecord(NamedTuple):
    kind: str
    training: bool
    weight: int | None
    """The first of its own."""
    settings: Settings
    weight_sample: Tensor | None


class Layer(NamedTuple):
    path: str
    shape: tuple[int, ...]
    sample: Tensor
    """Some of its output's values, at the same places for each index of the first axis."""


@dataclass(eq=False)
class CallRecord:
    name: str
    lines: tuple[str, ...]
    """The script's lines that led to it, the innermost first."""
    weights: frozenset[int]
    modules: dict[str, ModuleRecord]
    inputs: dict[str, Tensor]
    is_inner: bool
    """Its inputs were computed from weights, and are no batch."""
    has_graph: bool
    random_before: RandomState
    random_after: RandomState = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    layers: list[Layer] = field(default_factory=list)
    precision: str = "float32"
    """The coarsest that it computed in."""
    is_channels_last: bool = False
    """Some layer's output had that layout in memory."""
    dropouts: list[tuple[float, str]] = field(default_factory=list)
    """Of each that was turned off: its probability, and the last layer with weights before it."""
    trained: bool = False
    """A backward pass has reached it."""
    gradients: dict[str, list[Tensor]] = field(default_factory=dict)
    """At its outputs, in each backward pass: without a scaler's factor, and averaged over ranks."""
    targets: Tensor | None = None
    loss_settings: Settings = field(default_factory=dict)
    through_ddp: bool = False
    is_ours: bool = False
    """We made it, to try eval mode in a run that had not evaluated yet."""

    @property
    def is_random(self) -> bool:
        return self.random_before != self.random_after

    @property
    def training(self) -> bool:
        return any(module.training for module in self.modules.values())

    @property
    def size_bytes(self) -> int:
        tensors = *self.inputs.values(), *self.outputs.values(), *(x.sample for x in self.layers)
        return sum(tensor.nbytes for tensor in tensors) + 500 * len(self.modules) + 10_000


class NewWeight(NamedTuple):
    name: str
    is_buffer: bool
    value: Tensor


@dataclass
class Passes:
    """From the end of the step before until the gradients are ready."""

    world: int = 1
    calls: list[CallRecord] = field(default_factory=list)
    calls_left_out: int = 0
    new_weights: dict[int, NewWeight] = field(default_factory=dict)
    buffers: dict[int, Tensor] = field(default_factory=dict)
    """Those that have changed."""
    frozen: frozenset[int] = frozenset()
    loss: float | None = None
    loss_precision: str = "float32"
    gradient_sample: dict[str, Tensor] = field(default_factory=dict)
    compile_calls: list[str] = field(default_factory=list)
    packages: dict[str, str] = field(default_factory=dict)
    seed: int | None = None
    """The last that the script has given to torch."""
    is_last: bool = False
    """No update follows: the script has ended, or the steps that were asked for have."""
    script_ended: bool = False


@dataclass
class Update:
    """The rest of the step."""

    gradients: dict[int, Tensor | None] = field(default_factory=dict)
    """Of each weight that an optimizer has."""
    skipped: set[int] = field(default_factory=set)
    """Those whose update a gradient scaler skipped."""
    settings: dict[int, Settings] = field(default_factory=dict)
    """Of each weight's group."""
    new_weights: dict[int, NewWeight] = field(default_factory=dict)
    weights: dict[int, Tensor] = field(default_factory=dict)
    """Those that have changed."""
    by_hand: bool = False
