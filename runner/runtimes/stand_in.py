"""An engine in a model's place: which input and output is which, and batches of another size."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor

from runner.analysis.errors import InputError
from runner.analysis.tensors.walking import tensors_by_name, tensors_in
from runner.runtimes.exporting import Form
from runner.runtimes.interface import Engine, Tensors

T = TypeVar("T")


@dataclass(frozen=True)
class StandIn:
    engine: Engine
    returned: Form
    sources: Mapping[str, str] = field(default_factory=dict)
    """For each of the engine's inputs, the model's, where their names differ."""
    is_in_order: bool = False
    """Its outputs are all the model's, in order, whatever their names."""
    channels_last: Collection[str] = ()
    """The engine's inputs that are images in that layout."""

    def feeds(self, inputs: Tensors) -> dict[str, Tensor]:
        return {name: self._given(name, inputs).cpu().contiguous() for name in self.engine.inputs}

    def _given(self, name: str, inputs: Tensors) -> Tensor:
        x = inputs[self.sources.get(name, name)].detach()
        return x.movedim(1, -1) if name in self.channels_last else x

    def laid_out_for(self, inputs: Tensors) -> "StandIn":
        """Unless the model gives images too, whose layout in the file would not be known."""
        own = [
            name
            for name, shape in self.engine.inputs.items()
            if len(shape) == 4 == (x := self._given(name, inputs)).ndim
            and shape[3] == x.shape[1] != x.shape[3]
        ]
        gives_images = any(x.ndim == 4 for x in tensors_in(self.returned.empty))
        return self if gives_images else replace(self, channels_last=own)

    def takes(self, inputs: Tensors) -> bool:
        return all(
            size in (actual, None)
            for name, shape in self.engine.inputs.items()
            for size, actual in zip(shape, self._given(name, inputs).shape, strict=False)
        )

    @property
    def batch_size(self) -> int | None:
        """If it is fixed."""
        sizes = {shape[0] for shape in self.engine.inputs.values() if shape}
        return sizes.pop() if len(sizes) == 1 else None

    def parts(self, inputs: Tensors) -> Iterator[tuple[dict[str, Tensor], int | None]]:
        """The engine's inputs for each of its calls; and if they are cut, how many items are real.

        The last is filled up with items from the start.
        """
        feeds, size = self.feeds(inputs), self.batch_size
        counts = {len(x) if x.ndim else 0 for x in feeds.values()}
        count = counts.pop() if len(counts) == 1 else 0
        if not size or count in (0, size):
            yield feeds, None
            return
        for start in range(0, count, size):
            rows = torch.arange(start, start + size) % count
            yield {name: x[rows] for name, x in feeds.items()}, min(size, count - start)

    def __call__(self, inputs: Tensors) -> dict[str, Tensor]:
        """By the names of the model's outputs. A file may lack some."""
        each = []
        for feeds, real in self.parts(inputs):
            outputs = self._computed(feeds)
            if real and any(x.shape[:1] != (self.batch_size,) for x in outputs):
                raise InputError(
                    f"{self.engine.name} takes batches of {self.batch_size}, and its outputs are "
                    "not by item, so a batch of another size cannot be cut for it."
                )
            each.append([x[:real] if real else x for x in outputs])
        joined = [torch.cat(own) if own[1:] else own[0] for own in zip(*each, strict=True)]
        return self.named(joined)

    def named(self, outputs: Sequence[T]) -> dict[str, T]:
        """One value for each of the engine's outputs, matched by name or else in order."""
        wanted, names = tensors_by_name(self.returned.empty, "output"), self.engine.outputs
        if self.is_in_order or not names or not set(names) <= wanted.keys():
            names = [name for name, x in wanted.items() if x.ndim]  # a loss is seldom exported
            names = list(wanted) if len(outputs) > len(names) else names
        return dict(zip(names, outputs, strict=False))

    def _computed(self, feeds: Tensors) -> list[Tensor]:
        try:
            return [torch.as_tensor(x) for x in self.engine.compute(feeds)]
        except InputError:
            raise
        except Exception as error:
            shapes = ", ".join(str(tuple(x.shape)) for x in feeds.values())
            reason = " ".join(str(error).split())[:400]
            raise InputError(
                f"{self.engine.title} cannot run {self.engine.name} on {shapes}: {reason}"
            ) from None
