"""What was found inside a model that another runtime runs. Needs only the standard library."""

from dataclasses import dataclass, replace
from typing import Any

from ..numerics.difference import ROOT, Layer


@dataclass(frozen=True)
class NodeFault:
    """A node whose own error is beyond rounding, when it is fed the PyTorch model's values."""

    node: str
    op: str
    place: str
    """The PyTorch module, or else the node's name."""
    error: float | None
    """Its own relative error. None if that is not finite."""
    effect: float | None
    """What it adds to the relative error of the outputs."""
    cause: str
    """A sentence."""

    def __str__(self) -> str:
        where = "" if self.place in (self.node, ROOT) else f", in the module {self.place}"
        return f"{self.node} ({self.op}){where}. {self.cause}"


@dataclass(frozen=True)
class Inside:
    items: int
    error: float | None
    """Of the outputs. Each column or channel counts alike, however small its values are."""
    is_beyond_rounding: bool
    precision: str = "float32"
    """The coarsest that was computed in."""
    confined: str | None = None
    """A sentence on the columns or channels of the outputs to which the error is confined."""
    layers: tuple[Layer, ...] = ()
    faults: tuple[NodeFault, ...] = ()
    """The first comes first."""
    is_quantized: bool = False
    remark: str | None = None
    """A sentence on what the faults leave open."""

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Inside":
        layers = tuple(Layer(**one) for one in fields["layers"])
        faults = tuple(NodeFault(**one) for one in fields["faults"])
        return replace(cls(**fields), layers=layers, faults=faults)

    @property
    def finding(self) -> str:
        """Where the outputs' error comes from."""
        first = (
            f"The first node that differs by more than rounding is {self.faults[0]}"
            if self.faults
            else ""
        )
        return " ".join(filter(None, (self.confined, first, self.remark)))
