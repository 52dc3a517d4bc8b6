"""A hash and a few features of each item that a model is given, made on the item's own device."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from runner.analysis.outputs.scored_items import BANDS, HASHED_VALUES, MOST_SKETCHED, ItemGroup
from runner.analysis.tensors.values import on_the_host

_MOST_WAITING = 1 << 18


@dataclass
class ItemSketch:
    """The calls of one model from one place in the code, since the last step of training."""

    steps: int
    shape: tuple[int, ...]
    are_tokens: bool
    may_train: bool
    """They record gradients, so a backward pass would show them to be no evaluation."""
    earlier: int = 0
    """How many evaluations from the same place it has replaced."""
    may_lack_items: bool = False
    count: int = 0
    sketched: int = 0
    last_tokens: Tensor | None = None
    largest_call: int = 0
    hashes: list[Tensor] = field(default_factory=list)
    features: list[Tensor] = field(default_factory=list)
    waiting: list[tuple[Tensor, Tensor | None]] = field(default_factory=list)
    """Small batches and their masks. A later evaluation replaces most before they are sketched."""
    values_waiting: int = 0

    def add(self, batch: Tensor, mask: Any) -> None:
        rows = batch.detach().reshape(len(batch), -1)
        fits = isinstance(mask, Tensor) and mask.shape == rows.shape and self.are_tokens
        self.values_waiting += rows.numel()
        is_full = self.values_waiting > _MOST_WAITING
        self.waiting.append((rows if is_full else rows.clone(), mask != 0 if fits else None))
        self.count += len(rows)
        if is_full:
            self.sketch()

    def without_generated(self, tokens: Tensor) -> list[Tensor]:
        """A later step of generation has one token, or adds one. Such rows become zeros."""
        last = self.last_tokens
        if last is not None and tokens.shape[1] == 1 < last.shape[1]:
            self.may_lack_items = True
            return []
        self.last_tokens = tokens.clone()
        if last is None or tokens[:, :-1].shape != last.shape or tokens.device != last.device:
            return [tokens]
        return [tokens * (tokens[:, :-1] != last).any()]

    def sketch(self) -> None:
        def form(entry: tuple[Tensor, Tensor | None]) -> object:
            return entry[0].shape[1], entry[0].dtype, entry[0].device, entry[1] is None

        for _, alike in itertools.groupby(self.waiting, form):
            parts, masks = zip(*alike, strict=True)
            rows = torch.cat(parts) if len(parts) > 1 else parts[0]
            self.hashes.append(hashes_of(rows, None if masks[0] is None else torch.cat(masks)))
            if (room := MOST_SKETCHED - self.sketched) > 0:
                self.features.append(features_of(rows[:room]))
                self.sketched += len(rows)
        self.waiting, self.values_waiting = [], 0


def as_groups(sketches: dict[str, ItemSketch]) -> list[ItemGroup]:
    """Each place's items as arrays, with one wait for the device."""
    parts = []
    for own in sketches.values():
        own.sketch()
        for tensors in (own.hashes, own.features):
            joined = torch.cat([part.to(own.hashes[0].device) for part in tensors])
            parts.append(joined.flatten().view(torch.uint8))
    copies, groups = (copy.clone().numpy() for copy in on_the_host(parts)), []
    for place, own in sketches.items():
        hashes, features = next(copies).view(np.int64), next(copies).view(np.float32)
        features = features.reshape(-1, own.features[0].shape[1])
        if own.are_tokens and (real := hashes != 0).any():
            hashes, features = hashes[real], features[real[: len(features)]]
        groups.append(
            ItemGroup(place, hashes, features, own.shape, own.are_tokens, own.may_lack_items)
        )
    return groups


def hashes_of(rows: Tensor, real: Tensor | None) -> Tensor:
    """Padding depends on the batch, so it adds nothing. `real` is where there is none."""
    if rows.is_floating_point():
        sampled = rows[:, :: rows.shape[1] // HASHED_VALUES | 1]
        numbers = (sampled.float() + 0.0).contiguous().view(torch.int32).long()
    else:
        numbers = rows.long() if real is None else rows.long() * real
    places = (torch.ones_like(numbers[:1]) if real is None else real).cumsum(1)
    return (numbers * (places * places * 7919 % 65521 + 1)).sum(1)


def features_of(rows: Tensor) -> Tensor:
    values = rows.float()
    spread, mean = torch.std_mean(values, 1, correction=0)
    kinds = (
        (rows[:, :HASHED_VALUES].sort(1).values.diff(dim=1) != 0).sum(1)
        if not rows.is_floating_point()
        else mean
    )
    whole = torch.stack([mean, spread, values.amin(1), values.amax(1), kinds.float()], 1)
    return torch.cat([F.adaptive_avg_pool1d(values[:, None], BANDS)[:, 0], whole], 1)
