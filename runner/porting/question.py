"""What `port` asks of a task's sample, and its answer. Imports torch only when asked."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from runner.analysis.coverage import Coverage
from runner.analysis.errors import listed
from runner.analysis.numerics.difference import FORMAT
from runner.analysis.numerics.target import Target
from runner.inspection.questions import InARuntime
from runner.instrument.model_calls import Sample
from runner.rewriting.catalogue import Catalogue, catalogue
from runner.rewriting.rewrite import Rewrite

OLDEST_OPSET = 18
"""That torch's newer exporter writes."""


@dataclass(frozen=True)
class Replacement:
    op: str
    variants: list[str]
    """One of the catalogue, and those that it needs in turn."""
    kind: str
    """The worst of their classes, or different if it errs by more here."""
    exact: bool
    places: list[str]
    error: float | None
    """The relative error that it adds to the model's outputs, on a few captured items."""


@dataclass(frozen=True)
class Leftover:
    op: str
    places: list[str]
    why: str


@dataclass(frozen=True)
class Ported:
    replaced: list[Replacement]
    left: list[Leftover]
    """If there are any, no file was written."""
    rewrites: tuple[Rewrite, ...]
    inputs: dict[str, list[int | str | None]]
    """Their shapes in the file. None is a size that may vary, and text gives its limits."""
    notes: list[str]


def as_json(ported: Ported) -> bytes:
    fields = {
        name: value for name, value in asdict(ported).items() if name not in ("rewrites", "left")
    }
    covered = ("the nodes of the file", *(f"the input {name}" for name in ported.inputs))
    fields |= Coverage(covered, ("its scores, which verdict.json has",)).to_dict()
    return json.dumps({"format": FORMAT} | fields, indent=2).encode()


def as_lines(ported: Ported) -> Iterator[str]:
    yield "Replaced:" if ported.replaced else "No op was replaced from the catalogue."
    for one in ported.replaced:
        kind = (
            "exact" if one.exact else "exact except at ties" if one.kind == "edge" else "not exact"
        )
        cost = "not finite" if one.error is None else f"{one.error:.2g}"
        yield (
            f"  {one.op} by {' and '.join(one.variants)} ({kind}; "
            f"adds a relative error of {cost}) in {listed(one.places, 3)}"
        )
    if ported.left:
        yield "The target still cannot run:"
        yield from (f"  {one.op} in {listed(one.places, 3)}: {one.why}" for one in ported.left)
        return
    sizes = {name: ", ".join(str(n or "any") for n in own) for name, own in ported.inputs.items()}
    takes = ", ".join(f"{name} ({shape})" for name, shape in sizes.items())
    yield f"The target can run every node of the file. Its inputs: {takes}."
    yield from (*ported.notes, "")


@dataclass(frozen=True)
class PortQuestion(InARuntime):
    target: Target
    own: tuple[Rewrite, ...]
    """The user's, which take precedence."""
    path: Path
    """Where to write the model."""
    fixed_shapes: bool = False
    batch_size: int | None = None
    """With fixed shapes. By default it is the code's."""
    opset: int | None = None
    catalogue: Catalogue = field(default_factory=catalogue)

    def __call__(self, sample: Sample) -> Ported:
        from runner.porting.port import port

        return port(sample, self)
