"""Adding up, batch by batch, how one model's outputs differ between the arms."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..tensors.channels import error_of
from ..tensors.distances import Array, ErrorSums
from .changes import MovedItem, OutputChanges, OutputError
from .predictions import Predictor
from .stored_output import StoredOutput, alike

Outputs = Mapping[str, StoredOutput]
_WORST_ITEMS = 10


@dataclass
class ItemMove:
    """How far one item's outputs moved between the arms."""

    largest: float = 0.0
    broken: bool = False
    sampled: bool = False
    predicted: list[tuple[Array, Array]] = field(default_factory=list)
    """Both arms' predictions, for each output that has any."""
    predictions: int = 0
    """Those of the output that has most. A head with fewer must not be drowned among them."""
    share_changed: float = 0.0
    """In the output where that is largest."""
    share_reordered: float = 0.0
    """The same for predictions whose classes are in another order, where that is asked."""
    mended: bool = False

    @property
    def changed(self) -> int:
        return math.ceil(self.share_changed * self.predictions - 1e-6)

    @property
    def reordered(self) -> int:
        return math.ceil(self.share_reordered * self.predictions - 1e-6)


class Tally:
    """`measure` each batch, `count` each of its items, and then read `changes`."""

    def __init__(
        self,
        predictors: Mapping[str, Predictor],
        unsure: Mapping[str, Predictor] = {},
        *,
        by_channel: bool = False,
    ) -> None:
        """`unsure` has the outputs from which the code may predict in any way, and their axes."""
        self.predictors, self._unsure = predictors, unsure
        self._reordered = self._mended = 0
        self._worst_channel = 0.0 if by_channel else None
        self._sums = defaultdict[str, ErrorSums](lambda: ErrorSums(skips_masked=True))
        self._worst: list[tuple[tuple[bool, bool, float, int], MovedItem]] = []
        self._items = self._predictions = self._changed = self._broken = self._sampled = 0
        self._by_position = self._incomplete = False

    def measure(self, pairs: Sequence[tuple[Outputs, Outputs]]) -> list[ItemMove]:
        """Adds the errors of a batch's items. `count` adds their predictions."""
        moves = [ItemMove() for _ in pairs]
        for name in dict.fromkeys(name for old, _ in pairs for name in old):
            predictor = self.predictors.get(name, Predictor())
            groups: dict[object, list[tuple[ItemMove, StoredOutput, StoredOutput]]] = defaultdict(
                list
            )
            for move, (olds, news) in zip(moves, pairs, strict=True):
                if (old := olds.get(name)) is None or (new := news.get(name)) is None:
                    continue
                if old.shape != new.shape:
                    move.broken = True
                elif old.values.size:
                    if not (old.is_whole and new.is_whole):
                        old, new = alike(old, new, predictor)
                    groups[old.values.shape, old.predictor, old.steps].append((move, old, new))
            for group in groups.values():
                self._measure(name, predictor, group)
        return moves

    def count(self, item: str, move: ItemMove) -> None:
        self._items += 1
        self._predictions += move.predictions or move.broken
        self._changed += (move.predictions or 1) if move.broken else move.changed
        self._reordered += max(move.reordered - move.changed, 0) * (not move.broken)
        self._broken += move.broken
        self._mended += move.mended
        self._sampled += move.sampled
        self._by_position |= move.predictions > 1
        order = move.broken, move.changed > 0, move.largest, -self._items
        if any(order[:3]) and (len(self._worst) < _WORST_ITEMS or order > self._worst[0][0]):
            single = move.predictions == 1 == len(move.predicted) == move.predicted[0][0].size
            moved = MovedItem(
                item,
                None if move.broken else move.largest,
                move.changed if move.predictions else None,
                *(int(side[0]) for side in (move.predicted[0] if single else ())),
            )
            push = heapq.heappush if len(self._worst) < _WORST_ITEMS else heapq.heappushpop
            push(self._worst, (order, moved))

    def changes(self) -> OutputChanges:
        errors = {name: _error(sums) for name, sums in self._sums.items()}
        predicting = [name for name, one in self.predictors.items() if one.kind != "none"]
        leading = [errors[name] for name in predicting if name in errors] or errors.values()
        kinds = [self.predictors[name].kind for name in predicting]
        return OutputChanges(
            items=self._items,
            error=max(leading, key=lambda error: error.relative, default=None),
            by_output=errors,
            predictions=self._predictions if predicting and not self._incomplete else None,
            changed=self._changed if predicting else 0,
            per="position" if self._by_position else "item",
            is_one_class=kinds == ["largest"] and not self._by_position,
            may_have_changed=self._reordered and self._reordered + self._changed,
            broken=self._broken,
            mended=self._mended,
            worst_channel=self._worst_channel,
            worst=tuple(moved for _, moved in sorted(self._worst, reverse=True)),
            notes=tuple(self._notes()),
        )

    def _measure(
        self,
        name: str,
        predictor: Predictor,
        group: Sequence[tuple[ItemMove, StoredOutput, StoredOutput]],
    ) -> None:
        moves, *sides = zip(*group, strict=True)
        first = sides[0][0]
        old, new = whole = [np.stack([kept.values for kept in side]) for side in sides]
        if first.is_whole and self._worst_channel is not None:
            self._worst_channel = max(self._worst_channel, min(error_of(old, new).worst, 1e300))
        if first.is_whole:
            old, new = predictor.positions(old), predictor.positions(new)
            predicted = [predictor(old), predictor(new)]
        elif first.predictor == predictor and predictor.kind != "none":
            predicted = [np.stack([kept.predicted for kept in side]) for side in sides]
        else:
            predicted = [None, None]
            self._incomplete |= predictor.kind != "none"
        has_all_classes = first.steps[1] == 1 and predicted[0] is not None
        with_kl = predictor.kind == "largest" and has_all_classes
        errors, *kinds = self._sums[name].add(old, new, with_kl=with_kl)
        for move, largest, broken, mended in zip(moves, errors.tolist(), *kinds, strict=True):
            move.largest = max(move.largest, largest)
            move.broken |= bool(broken)
            move.mended |= bool(mended)
            move.sampled |= first.steps != (1, 1)
        if predicted[0] is not None and predicted[1] is not None:
            changed = (predicted[0] != predicted[1]).sum(1).tolist()
            rows = zip(moves, changed, predicted[0], predicted[1], strict=True)
            for move, count, one, other in rows:
                move.predicted.append((one, other))
                move.predictions = max(move.predictions, len(one))
                move.share_changed = max(move.share_changed, count / len(one))
        if layout := self._unsure.get(name):
            if first.is_whole:
                shares = _reordered(*(layout.positions(side) for side in whole))
            else:
                shares = _reordered(old, new) if has_all_classes else errors > 0
            for move, share in zip(moves, shares.tolist(), strict=True):
                move.share_reordered = max(move.share_reordered, share)

    def _notes(self) -> Iterator[str]:
        if self._sampled:
            yield (
                f"The outputs are large, so the errors of {self._sampled} items come from a sample "
                "of their values. All their predictions were compared."
            )


def _reordered(old: Array, new: Array) -> Array:
    """Each item's share of positions whose classes changed in their order, or in their ties."""
    order = np.argsort(old, -1)
    ranked = (np.take_along_axis(side, order, -1) for side in (old, new))
    before, after = ((own[..., 1:] > own[..., :-1], own[..., 1:] < own[..., :-1]) for own in ranked)
    return np.asarray(((before[0] != after[0]) | after[1]).any(-1).mean(1))


def _error(sums: ErrorSums) -> OutputError:
    kl = max(sums.kl / sums.kl_positions, 0) if sums.kl_positions else None
    return OutputError(min(sums.largest, 1e300), min(sums.relative, 1e300), kl)
