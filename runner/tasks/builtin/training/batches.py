"""Data held on the device, and the batches that a seed draws from it."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from runner.tasks.builtin.data.dataset import Dataset, padded
from runner.tasks.builtin.settings import Recipe

_STEPS_A_DRAW = 256
_EVALUATION_ITEMS = 32
_EVALUATION_VALUES = 1 << 22
_EVALUATION_LOGITS = 1 << 26


class Batches:
    """Standardised inputs with their targets. For segmentation the targets are masks."""

    def __init__(self, dataset: Dataset, device: torch.device) -> None:
        self.dataset = dataset
        self.device = device
        self.channels: int = dataset.train.inputs.shape[1]
        self.classes = len(dataset.classes)
        self.segments: bool = dataset.train.inputs.ndim == 4
        self._train, self._test = (
            (torch.from_numpy(split.inputs).to(device), torch.from_numpy(split.targets).to(device))
            for split in (dataset.train, dataset.test)
        )
        sample = dataset.train.inputs[:: max(len(dataset.train.inputs) // 64, 1), ..., ::2, ::2]
        self._mean = float(sample.mean(dtype=np.float64))
        self._scale = 1 / (float(sample.std(dtype=np.float64)) or 1)

    def training(
        self, recipe: Recipe, rng: np.random.Generator, layout: torch.memory_format
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Endless random crops, mirrored half of the time if the recipe says so."""
        inputs, targets = self._train
        extents = self.dataset.train.extents
        while True:
            # Drawn for many steps at once, so that the loop never waits for a copy to the device.
            items = rng.integers(len(extents), size=(_STEPS_A_DRAW, recipe.batch_size))
            corners = rng.integers(np.maximum(extents[items] - recipe.crop, 0) + 1)
            draws = np.stack(
                [items, *corners.transpose(2, 0, 1), rng.integers(2, size=items.shape)], 1
            )
            for item, row, column, mirror in torch.from_numpy(draws).to(self.device):
                flip = mirror if recipe.flip else None
                batch = _crop(inputs, item, row, column, recipe.crop, flip)
                if self.segments:
                    labels = _crop(targets, item, row, column, recipe.crop, flip)
                else:
                    labels = targets[item]
                yield self._standardise(batch, layout), labels

    def held_out(
        self, recipe: Recipe, layout: torch.memory_format
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Every held-out item once, in order: whole images, or the centre of each video."""
        inputs, targets = self._test
        if not self.segments:
            margin = (inputs.shape[-1] - recipe.crop) // 2
            inputs = inputs[..., margin : margin + recipe.crop, margin : margin + recipe.crop]
        most = min(
            max(_EVALUATION_VALUES // inputs[0].numel(), 1 if self.segments else 4),
            _EVALUATION_ITEMS,
        )
        if self.segments:
            most = min(most, max(_EVALUATION_LOGITS // (self.classes * targets[0].numel()), 1))
        sizes = [tuple(map(padded, extent)) for extent in self.dataset.test.extents.tolist()]
        start = 0
        for (rows, columns), alike in itertools.groupby(sizes):
            end = start + len(list(alike))
            for first in range(start, end, most):
                part = slice(first, min(first + most, end))
                labels = targets[part, :rows, :columns] if self.segments else targets[part]
                yield self._standardise(inputs[part, ..., :rows, :columns], layout), labels
            start = end

    def _standardise(self, inputs: Tensor, layout: torch.memory_format) -> Tensor:
        values = inputs.to(torch.float32, memory_format=layout, copy=True)
        # What stands still in a video tells nothing about its motion, and is quickly memorised.
        return values.sub_(self._mean if self.segments else values.mean(2, keepdim=True)).mul_(
            self._scale
        )


def _crop(
    source: Tensor, item: Tensor, row: Tensor, column: Tensor, side: int, flip: Tensor | None
) -> Tensor:
    """One square from each chosen item of (N, ..., H, W), in a single gather."""
    windows = source.unfold(-2, side, 1).unfold(-2, side, 1).movedim((-4, -3), (1, 2))
    crops = windows[item, row, column]
    if flip is None:
        return crops
    both = torch.stack([crops, crops.flip(-1)], 1).flatten(0, 1)  # where() is slow on bytes
    return both.index_select(0, 2 * torch.arange(len(flip), device=flip.device) + flip)
