"""Sketching the items that the models are given to evaluate, without waiting for the device."""

import itertools
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from runner.analysis.outputs.scored_items import BANDS, MOST_SKETCHED, ItemGroup, packed
from runner.analysis.tensors.torch_internals import is_making_a_graph, is_plain
from runner.analysis.tensors.values import on_the_host
from runner.analysis.tensors.walking import tensors_in
from runner.cache.recording import unrecorded
from runner.cache.run_folder import ITEMS
from runner.instrument.events import Call, Observer
from runner.instrument.models import is_calibrating
from runner.instrument.spec import ITEMS_KEPT

_MOST_GROUPS, _MOST_ITEMS, _MOST_WAITING, _HASHED_VALUES = 16, 1 << 20, 1 << 18, 4096
_MOST_CALLS_A_STEP = 32
_NOT_THE_ITEM = re.compile(r"mask|label|target|position|type_ids|past|cache")


@dataclass
class _Group:
    """The calls of one model from one place in the code, since the last step of training."""

    steps: int
    shape: tuple[int, ...]
    are_tokens: bool
    may_train: bool
    """They record gradients, so a backward pass would show them to be no evaluation."""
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
            self.hashes.append(_hashes(rows, None if masks[0] is None else torch.cat(masks)))
            if (room := MOST_SKETCHED - self.sketched) > 0:
                self.features.append(_features(rows[:room]))
                self.sketched += len(rows)
        self.waiting, self.values_waiting = [], 0


class ScoredItems(Observer):
    def start(self) -> None:
        self._groups: dict[str, _Group] = {}
        self._like_training: list[Call] = []
        """Calls since the last backward pass. A script may evaluate without eval() or no_grad()."""

    def forked(self) -> None:
        self.start()

    def before_call(self, call: Call) -> None:
        gradients = torch.is_grad_enabled()
        if is_making_a_graph():
            return
        if not (gradients and self.tap.steps and call.module.training):
            self._add(call, _place(call), gradients=gradients)
        else:
            self._like_training.append(call)
            if len(self._like_training) == _MOST_CALLS_A_STEP:
                self._add_those_like_training()

    def _add_those_like_training(self) -> None:
        for call in self._like_training:
            self._add(call, call.name, gradients=True)
        self._like_training = []

    def _add(self, call: Call, place: str, *, gradients: bool) -> None:
        if not (batches := _batches(call)) or is_calibrating(call.model):
            return
        steps, are_tokens = self.tap.steps, not batches[0].is_floating_point()
        group = self._groups.get(place)
        if group is None or group.steps != steps:
            if group is None and len(self._groups) == _MOST_GROUPS:
                del self._groups[min(self._groups, key=lambda own: self._groups[own].count)]
            shape = tuple(batches[0].shape[1:])
            group = self._groups[place] = _Group(steps, shape, are_tokens, gradients)
        if group.count >= _MOST_ITEMS:
            return
        if are_tokens and batches[0].ndim == 2:
            batches = group.without_generated(batches[0])
        for batch in batches:
            group.add(batch, call.kwargs.get("attention_mask"))
        group.largest_call = max(group.largest_call, sum(map(len, batches)))

    def before_backward(self, roots: Sequence[Tensor], *, keeps_graph: bool) -> None:
        self._like_training.clear()
        if self._groups:
            self._groups = {place: own for place, own in self._groups.items() if not own.may_train}

    def report(self, *, ended: bool) -> dict[str, Any]:
        groups: list[ItemGroup] = []
        with suppress(RuntimeError):  # a device that has failed cannot be asked
            groups = self._settled() if ended else []
        if not groups:
            return {}
        with unrecorded(), suppress(FileNotFoundError):  # the run has ended
            path = self.spec.folder.path / f"{self.tap.rank:05}-{os.getpid()}{ITEMS}"
            path.write_bytes(packed(groups))
        hashes = np.unique(np.concatenate([group.hashes for group in groups]))
        mixed = (total * 0x9E3779B97F4A7C15 % (1 << 61) >> 13 for total in hashes.tolist())
        return {"items": sorted(mixed)[:ITEMS_KEPT]}

    def _settled(self) -> list[ItemGroup]:
        """Without a check before the training, or one batch that is timed again and again."""
        if not any(own.steps and not own.may_train for own in self._groups.values()):
            self._add_those_like_training()
        kept = {p: own for p, own in self._groups.items() if own.steps} or self._groups
        for own in kept.values():
            own.sketch()
        parts = [
            torch.cat([part.to(own.hashes[0].device) for part in tensors])
            .flatten()
            .view(torch.uint8)
            for own in kept.values()
            for tensors in (own.hashes, own.features)
        ]
        copies = (copy.clone().numpy() for copy in on_the_host(parts))
        groups, timed = list[ItemGroup](), list[ItemGroup]()
        for place, own in kept.items():
            hashes, features = next(copies).view(np.int64), next(copies).view(np.float32)
            features = features.reshape(-1, own.features[0].shape[1])[:MOST_SKETCHED]
            if own.are_tokens and (real := hashes != 0).any():
                hashes, features = hashes[real], features[real[: len(features)]]
            repeats = 2 * len(np.unique(hashes)) <= min(len(hashes), 2 * own.largest_call)
            group = ItemGroup(
                place, hashes, features, own.shape, own.are_tokens, own.may_lack_items
            )
            (timed if repeats else groups).append(group)
        return groups or timed


def _batches(call: Call) -> list[Tensor]:
    """The largest input, whose rows are the items; or each of a list of images."""
    given = [*call.args, *(v for key, v in call.kwargs.items() if not _NOT_THE_ITEM.search(key))]
    usable = [x for x in tensors_in(given) if is_plain(x) and x.ndim and x.numel()]
    usable = [x for x in usable if not x.is_complex()]
    images = given[0] if given and isinstance(given[0], list) else []
    if images and all(any(one is x for x in usable) and one.ndim == 3 for one in images):
        return [image[None] for image in images]
    return [max(usable, key=Tensor.numel)] if usable else []


def _place(call: Call) -> str:
    lines: list[object] = [call.name]
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("runner", "torch"):
            lines.append((frame.f_code.co_name, frame.f_lineno))
        frame = frame.f_back
    return str(hash(tuple(lines)))  # every process of a run has the same PYTHONHASHSEED


def _hashes(rows: Tensor, real: Tensor | None) -> Tensor:
    """Padding depends on the batch, so it adds nothing. `real` is where there is none."""
    if rows.is_floating_point():
        sampled = rows[:, :: rows.shape[1] // _HASHED_VALUES | 1]
        numbers = (sampled.float() + 0.0).contiguous().view(torch.int32).long()
    else:
        numbers = rows.long() if real is None else rows.long() * real
    places = (torch.ones_like(numbers[:1]) if real is None else real).cumsum(1)
    return (numbers * (places * places * 7919 % 65521 + 1)).sum(1)


def _features(rows: Tensor) -> Tensor:
    values = rows.float()
    spread, mean = torch.std_mean(values, 1, correction=0)
    kinds = (rows.sort(1).values.diff(dim=1) != 0).sum(1) if not rows.is_floating_point() else mean
    whole = torch.stack([mean, spread, values.amin(1), values.amax(1), kinds.float()], 1)
    return torch.cat([F.adaptive_avg_pool1d(values[:, None], BANDS)[:, 0], whole], 1)
