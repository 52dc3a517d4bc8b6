"""Finding the items of one of the variant's calls among those of the baseline's calls and ranks."""

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import NamedTuple

import torch
from torch import Tensor

from runner.instrument.lockstep.measures import (
    EPSILONS,
    FINE,
    distance,
    precision_of,
    sample_by_row,
)
from runner.instrument.lockstep.records import CallRecord

Names = dict[str, str]
"""The baseline's name for each of the variant's."""
_SIMILAR, _VALUES_FOR_SIMILARITY, _MOST_PAIRS = 0.95, 512, 1 << 22


class Part(NamedTuple):
    """These items of one of the baseline's calls are these of the variant's call."""

    call: CallRecord
    old: list[int]
    own: list[int]


@dataclass
class Match:
    parts: list[Part]
    names: Names
    """Of the inputs."""
    count: int
    axis: int = 0
    is_whole: bool = False
    """It is one call, with the same items in the same order and shapes."""
    is_same: bool = True
    """If not, the baseline's items are only those most like the variant's, or the next in turn."""
    is_padded: bool = False
    error: float = 0.0
    """Of the inputs."""
    counts: dict[CallRecord, int] = field(default_factory=dict)
    """The items in each of the baseline's calls."""

    @property
    def first(self) -> CallRecord:
        return self.parts[0].call

    def input(self, name: str, like: Tensor) -> Tensor | None:
        return self.values(lambda call: call.inputs.get(name), like)

    def output(self, name: str, like: Tensor) -> Tensor | None:
        return self.values(lambda call: call.outputs.get(name), like)

    def values(
        self, pick: Callable[[CallRecord], Tensor | None], like: Tensor, *, zeros: bool = False
    ) -> Tensor | None:
        """The baseline's, arranged as `like` is. Further padding is that of `like`, or `zeros`."""
        olds = [old for part in self.parts if (old := pick(part.call)) is not None]
        if len(olds) < len(self.parts):
            return None
        if self.is_whole:
            fits = _same_layout(olds[0].shape, like.shape)
            return olds[0].reshape(like.shape).to(like.device) if fits else None
        dtype = torch.promote_types(like.dtype, olds[0].dtype)
        result = torch.zeros(like.shape, dtype=dtype, device=like.device)
        if (
            rows := as_rows(result if zeros else result.copy_(like), self.count, self.axis)
        ) is None:
            return None
        for part, old in zip(self.parts, olds, strict=True):
            if (theirs := as_rows(old, self.counts[part.call], self.axis)) is None:
                return None
            theirs = theirs[part.old].to(like.device, dtype)
            if _same_layout(theirs.shape[1:], rows.shape[1:]):
                theirs = theirs.reshape(len(theirs), *rows.shape[1:])
            elif not (self.is_padded and theirs.ndim == rows.ndim):
                return None
            crop = _crop(rows, theirs)
            rows[crop][part.own] = theirs[crop]
        return result


def as_rows(tensor: Tensor, count: int, axis: int) -> Tensor | None:
    """A view with an index for each item, also where that axis was flattened with the next."""
    for own in (axis, 0):
        if tensor.ndim > own and tensor.shape[own] == count:
            return tensor.movedim(own, 0)
    if not tensor.ndim or len(tensor) % count:
        return None
    return torch.unflatten(tensor, 0, (-1, count) if axis else (count, -1)).movedim(axis, 0)


def pair_names(own: Mapping[str, Tensor], old: Mapping[str, Tensor]) -> Names:
    """By name, and the rest in order, where both hold whole numbers or neither does."""
    names = {name: name for name in old if name in own and not name.startswith("output")}
    for is_alike in (lambda a, b: a.shape[1:] == b.shape[1:], lambda a, b: True):
        for name, tensor in own.items():
            free = (other for other in old if other not in names.values() and name not in names)
            kind = tensor.is_floating_point()
            alike = (
                n for n in free if old[n].is_floating_point() == kind and is_alike(tensor, old[n])
            )
            names |= zip([name], list(alike), strict=False)
    if not names and own and old:
        return {next(iter(own)): next(iter(old))}
    return {name: names[name] for name in sorted(names, key=lambda n: list(old).index(names[n]))}


class Pool:
    """The baseline's calls in one step, or in one evaluation, and which items have been found."""

    def __init__(self, by_rank: Sequence[Sequence[CallRecord]], rank: int, world: int) -> None:
        self._by_rank, self._rank, self._world = by_rank, rank, world
        self.calls = [call for own in by_rank for call in own if call.inputs and not call.is_inner]
        self.used: dict[CallRecord, Counter[int]] = {call: Counter() for call in self.calls}
        self.axis = 0
        self._followed: set[CallRecord] = set()
        self._indices: dict[object, dict[bytes, list[int]]] = {}

    def count(self, call: CallRecord) -> int:
        first = next(iter(call.inputs.values()))
        return first.shape[self.axis if first.ndim > self.axis else 0]

    @property
    def size(self) -> int:
        return sum(map(self.count, self.calls))

    @property
    def found(self) -> int:
        return sum(used.total() for used in self.used.values())

    def use(self, match: Match, times: int = 1) -> None:
        self.axis = match.axis
        for part in match.parts:
            if part.call in self.used:
                self.used[part.call].update(dict.fromkeys(part.old, times))
            else:
                self._followed.add(part.call)

    def find(self, own: CallRecord, weights: frozenset[int], *, nearest: bool) -> Match | None:
        """With `nearest`, other items stand in where the same ones are not there."""
        fit = (c for c in self.calls if c.weights & weights or not (c.weights and weights))
        calls = sorted(fit, key=lambda call: len(self.used[call]) >= self.count(call))
        if not (calls and own.inputs):
            return None
        names = pair_names(own.inputs, calls[0].inputs)
        alike = self._by_rank[self._rank] if len(self._by_rank) == self._world else ()
        next_call = next((call for call in calls if call in alike and not self.used[call]), None)
        whole = next_call and self._whole(own, next_call)
        if whole and whole.is_same:
            return whole
        mine, theirs = own.inputs[name := next(iter(names))], calls[0].inputs[names[name]]
        may_be_time_first = mine.ndim in (2, 3) and mine.shape[1:2] != theirs.shape[1:2]
        axes = (0, 1) if may_be_time_first or self.axis else (0,)
        found = next(filter(None, (self._exact(own, calls, names, axis) for axis in axes)), None)
        found = found or self._similar(own, calls, names)
        if found and found.is_same:
            return found
        return (found or whole or self._next_in_turn(own, calls, names)) if nearest else None

    def after(self, call: CallRecord) -> Sequence[CallRecord]:
        """The later calls of its rank."""
        rank = next((own for own in self._by_rank if call in own), ())
        return rank[rank.index(call) + 1 :] if rank else ()

    def following(self, before: Match, weights: frozenset[int]) -> Match | None:
        """For a call on what an earlier one returned: the same items, in the next such call."""
        parts, counts = [], {}
        for part in before.parts:
            later = itertools.takewhile(lambda call: call.is_inner, self.after(part.call))
            if not (call := next((call for call in later if call.weights & weights), None)):
                return None
            parts.append(part._replace(call=call))
            counts[call] = before.counts[part.call]
        return replace(before, parts=parts, counts=counts, names={}, is_same=True, error=0.0)

    def next_inner(self, own: CallRecord, weights: frozenset[int]) -> Match | None:
        """For a call on what an earlier step computed, as a GAN's critic gets."""
        calls = self._by_rank[self._rank] if len(self._by_rank) == self._world else ()
        for call in calls:
            if call.is_inner and call.weights & weights and call not in self._followed:
                match = self._whole(own, call)
                return match and replace(match, names={}, is_same=True, error=0.0)
        return None

    def identities(self) -> dict[tuple[int, int], bytes]:
        """Of each item, by the number of its call and its index there. Equal inputs share one."""
        found: dict[tuple[int, int], bytes] = {}
        for number, call in enumerate(self.calls):
            count = self.count(call)
            rows = [
                r for x in call.inputs.values() if (r := as_rows(x, count, self.axis)) is not None
            ]
            found |= {(number, row): key for row, key in enumerate(_keys(rows))}
        return found

    def _whole(self, own: CallRecord, call: CallRecord) -> Match | None:
        names = pair_names(own.inputs, call.inputs)
        if not all(
            _same_layout(own.inputs[a].shape, call.inputs[b].shape) for a, b in names.items()
        ):
            return None
        rows = list(range(self.count(call)))
        match = Match([Part(call, rows, rows)], names, len(rows), self.axis, is_whole=True)
        return _measured(replace(match, counts={call: len(rows)}), own)

    def _exact(
        self, own: CallRecord, calls: list[CallRecord], names: Names, axis: int
    ) -> Match | None:
        count = own.inputs[next(iter(names))].shape[axis]
        places: dict[int, tuple[CallRecord, int]] = {}
        keys: dict[object, list[bytes]] = {}
        counts, taken = {}, set[tuple[CallRecord, int]]()
        for may_be_used, call in itertools.product((False, True), calls):
            if not (pairs := _rows_of_both(own, call, names, axis)):
                continue
            counts[call] = len(pairs[0][1])
            crops = [_crop(*pair) for pair in pairs]
            form = axis, repr(crops), *names.values()
            if form not in keys:
                keys[form] = _keys([mine for mine, _ in pairs], crops)
            if (call, form) not in self._indices:
                index = self._indices[call, form] = {}
                for row, key in enumerate(_keys([theirs for _, theirs in pairs], crops)):
                    index.setdefault(key, []).append(row)
            for row, key in enumerate(keys[form]):
                for old in (
                    self._indices[call, form].get(key, ()) if key and row not in places else ()
                ):
                    if may_be_used or not (self.used[call][old] or (call, old) in taken):
                        places[row] = call, old
                        taken.add((call, old))
                        break
            if len(places) == count:
                return _match(own, places, names, axis, counts)
        return None

    def _similar(self, own: CallRecord, calls: list[CallRecord], names: Names) -> Match | None:
        """Items that were rounded, scaled or cut otherwise, each plainly like just one other."""
        pairs = {c: p[0] for c in calls[:64] if (p := _rows_of_both(own, c, names, self.axis))}
        items = [(call, row) for call, (_, theirs) in pairs.items() for row in range(len(theirs))]
        mine = next(iter(pairs.values()))[0] if pairs else None
        if mine is None or len(items) < 2 or len(items) * len(mine) > _MOST_PAIRS:
            return None
        crop = _crop(mine, *(theirs for _, theirs in pairs.values()))
        ours, *theirs = (_standardized(x[crop]) for x in (mine, *(t for _, t in pairs.values())))
        best = (ours @ torch.cat(theirs).T).nan_to_num(0).topk(2)
        distances = 1 - best.values
        chosen = best.indices[:, 0].tolist()
        is_plain = (distances[:, 0] < 1 - _SIMILAR) & (
            4 * distances[:, 0] <= distances[:, 1] + 1e-12
        )
        if not is_plain.all() or len(set(chosen)) < len(chosen):
            return None
        counts = {call: len(theirs) for call, (_, theirs) in pairs.items()}
        match = _match(own, dict(enumerate(items[n] for n in chosen)), names, self.axis, counts)
        return replace(_measured(match, own), **({"is_same": False} if match.is_padded else {}))  # type: ignore[arg-type]

    def _next_in_turn(self, own: CallRecord, calls: list[CallRecord], names: Names) -> Match | None:
        first = own.inputs[next(iter(names))]
        count = first.shape[self.axis if first.ndim > self.axis else 0]
        items = [(c, row) for c in self.calls if c in calls for row in range(self.count(c))]
        done = sum(self.used[call].total() for call in calls)
        chosen = items[done * self._world + self._rank * count :][:count]
        if len(chosen) < count:
            return None
        counts = {call: self.count(call) for call in calls}
        match = _match(own, dict(enumerate(chosen)), names, self.axis, counts)
        return replace(match, is_same=False)


def _match(
    own: CallRecord,
    places: Mapping[int, tuple[CallRecord, int]],
    names: Names,
    axis: int,
    counts: dict[CallRecord, int],
) -> Match:
    parts: dict[CallRecord, Part] = {}
    for row, (call, old) in sorted(places.items(), key=lambda entry: entry[0]):
        part = parts.setdefault(call, Part(call, [], []))
        part.old.append(old)
        part.own.append(row)
    each = [_rows_of_both(own, call, names, axis) for call in parts]
    is_padded = not all(
        pairs and all(a.shape[1:] == b.shape[1:] for a, b in pairs) for pairs in each
    )
    first, *others = parts.values()
    is_whole = not (others or is_padded) and first.old == list(range(counts[first.call]))
    return Match(
        list(parts.values()), names, len(places), axis, is_whole, True, is_padded, 0, counts
    )


def _measured(match: Match, own: CallRecord) -> Match:
    for name, other in match.names.items():
        mine = own.inputs[name]
        theirs = match.input(other, mine)
        if theirs is not None:
            error = distance(theirs, mine).relative
            unit = EPSILONS[precision_of(mine, match.first.inputs[other])]
            match.error = max(match.error, error)
            match.is_same &= error <= max(16 * FINE, unit) * mine.is_floating_point()
    return match


def _rows_of_both(
    own: CallRecord, call: CallRecord, names: Names, axis: int
) -> list[tuple[Tensor, Tensor]]:
    """The inputs that have an entry for each item. Empty unless the first input is one."""
    pairs: list[tuple[Tensor, Tensor]] = []
    for name, other in names.items():
        mine, theirs = own.inputs[name], call.inputs.get(other)
        if theirs is not None and min(mine.ndim, theirs.ndim) > axis:
            mine, theirs = mine.movedim(axis, 0), theirs.movedim(axis, 0)
            if _same_layout(mine.shape[1:], theirs.shape[1:]):
                theirs = theirs.reshape(len(theirs), *mine.shape[1:])
            counts = [(len(a), len(b)) for a, b in (*pairs[:1], (mine, theirs))]
            if mine.ndim == theirs.ndim and counts[0] == counts[-1]:
                pairs.append((mine, theirs))
        if not pairs:
            break
    return pairs


def _crop(*rows: Tensor) -> tuple[slice, ...]:
    sizes = zip(*(one.shape[1:] for one in rows), strict=True)
    return slice(None), *(slice(min(own)) for own in sizes)


def _keys(inputs: list[Tensor], crops: Sequence[tuple[slice, ...]] = ()) -> list[bytes]:
    """Empty for an item that has more than padding outside the first input's crop."""
    hashes = [blake2b(digest_size=12) for _ in inputs[0]]
    for rows, crop in itertools.zip_longest(inputs, crops):
        rows = rows.cpu()[crop or ...]
        rows = torch.view_as_real(rows) if rows.is_complex() else rows
        values = (
            rows.reshape(len(rows), -1).float() + 0.0
            if rows.is_floating_point()
            else rows.reshape(len(rows), -1).long()
        )
        for one, row in zip(hashes, values.contiguous().numpy(), strict=True):
            one.update(row.data)
    keys, first = [one.digest() for one in hashes], inputs[0].cpu()
    if crops and first[crops[0]].shape != first.shape:
        outside = torch.ones_like(first, dtype=torch.bool)
        outside[crops[0]] = False
        rest = first[outside].view(len(first), -1).double()
        is_padding = (rest == rest[:, -1].mode().values).all(1).tolist()
        return [key if padded else b"" for key, padded in zip(keys, is_padding, strict=True)]
    return keys


def _standardized(rows: Tensor) -> Tensor:
    values = sample_by_row(rows.cpu(), _VALUES_FOR_SIMILARITY)
    values = (values.real if values.is_complex() else values).double()
    values = values - values.mean(1, keepdim=True)
    return values / values.norm(dim=1, keepdim=True)  # type: ignore[no-any-return]


def _same_layout(one: Sequence[int], other: Sequence[int]) -> bool:
    """Whether one shape is the other with some axes flattened."""
    ends = [{1, *_products(shape)} for shape in (one, other)]
    return max(ends[0]) == max(ends[1]) and (ends[0] <= ends[1] or ends[1] <= ends[0])


def _products(shape: Sequence[int]) -> Iterator[int]:
    return itertools.accumulate(shape, operator.mul)
