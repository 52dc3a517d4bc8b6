"""Finding the calls that evaluate a model, and sketching their items."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.analysis.outputs.scored_items import NOT_THE_ITEM, ItemGroup, packed, place_in_the_code
from runner.analysis.tensors.torch_internals import is_making_a_graph, is_plain
from runner.analysis.tensors.walking import tensors_in
from runner.cache.recording import unrecorded
from runner.cache.run_folder import ITEMS
from runner.instrument.events import Call, Observer
from runner.instrument.item_sketches import ItemSketch, as_groups
from runner.instrument.models import is_calibrating
from runner.instrument.spec import ITEMS_KEPT

_MOST_GROUPS, _MOST_ITEMS, _MOST_CALLS_A_STEP = 16, 1 << 20, 32


class ScoredItems(Observer):
    def start(self) -> None:
        self._groups: dict[str, ItemSketch] = {}
        self._like_training: list[Call] = []
        """Calls since the last backward pass. A script may evaluate without eval() or no_grad()."""

    def forked(self) -> None:
        self.start()

    def before_call(self, call: Call) -> None:
        gradients = torch.is_grad_enabled()
        if is_making_a_graph():
            return
        if not (gradients and self.tap.steps and call.module.training):
            self._add(call, place_in_the_code(call.name), gradients=gradients)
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
        steps, are_tokens = (
            self.tap.steps,
            batches[0].ndim == 2 and not batches[0].is_floating_point(),
        )
        group = self._groups.get(place)
        if group is None or group.steps != steps:
            if group is None and len(self._groups) == _MOST_GROUPS:
                del self._groups[min(self._groups, key=lambda own: self._groups[own].count)]
            shape, earlier = tuple(batches[0].shape[1:]), group.earlier + 1 if group else 0
            group = self._groups[place] = ItemSketch(steps, shape, are_tokens, gradients, earlier)
        if group.count >= _MOST_ITEMS:
            return
        if are_tokens:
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
        """Without a check before the training, a teacher, or one batch that is only timed."""
        steps = self.tap.steps
        self._groups = {
            place: own
            for place, own in self._groups.items()
            if own.steps == steps or 2 * own.earlier < steps
        }
        if not any(own.steps and not own.may_train for own in self._groups.values()):
            self._add_those_like_training()
        kept = {place: own for place, own in self._groups.items() if own.steps} or self._groups
        groups = as_groups(kept)

        def is_timed(one: ItemGroup) -> bool:
            distinct = len(np.unique(one.hashes))
            return 2 * distinct <= len(one.hashes) and distinct <= kept[one.place].largest_call

        return [one for one in groups if not is_timed(one)] or groups


def _batches(call: Call) -> list[Tensor]:
    """The largest input, whose rows are the items; or each of a list of images."""
    given = [*call.args, *(v for key, v in call.kwargs.items() if not NOT_THE_ITEM.search(key))]
    usable = [x for x in tensors_in(given) if is_plain(x) and x.ndim and x.numel()]
    usable = [x for x in usable if not x.is_complex()]
    images = given[0] if given and isinstance(given[0], list) else []
    if images and all(any(one is x for x in usable) and one.ndim == 3 for one in images):
        return [image[None] for image in images]
    return [max(usable, key=Tensor.numel)] if usable else []
