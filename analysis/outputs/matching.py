"""Comparing two runs' records of outputs, whatever the order in which they met the items.

Items are matched by their inputs. A call whose inputs came out of a model, such as a decoder's, is
matched by its place after the last call that was matched.
"""

import math
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..numerics.difference import Layer
from ..tensors.distances import finite, relative_error
from .changes import OutputChanges
from .error_tally import ItemMove, Tally
from .inside import Inside
from .model_pairs import ModelPair, pair_models, shown
from .predictions import Predictor, by_form, predictors
from .record import INCOMPLETE, INSIDE, RUNTIME, SUFFIX, USES, RecordedCall, RecordReader
from .stages import with_stages
from .stored_output import named_like


@dataclass(frozen=True)
class _Partner:
    """Where the variant met an item."""

    record: RecordReader
    call: int
    place: int


@dataclass
class _OpenItem:
    """An item that is not yet counted, since another step of generation may follow."""

    number: int
    key: int
    move: ItemMove
    last_changed: bool
    steps: int = 1
    parted: bool = False


class _ModelItems:
    """One model's items, with the steps of a generated sequence joined into one item."""

    def __init__(self, tally: Tally, *, assumed: bool, gives_features: bool) -> None:
        self.tally, self.assumed, self.gives_features = tally, assumed, gives_features
        self.keys, self.changed, self.repeats = array("q"), array("b"), array("b")
        self.batches: set[int] = set()
        self.changed_at_first, self.changed_again = set[int](), set[int]()
        self.open: dict[int, _OpenItem] = {}
        self.given = self.unmatched = 0
        self.generates = self.has_beams = self.repeating = False
        self.first_changed_token = math.inf

    def close(self) -> None:
        for item in self._sequences():
            move = item.move
            if item.steps > 1 or item.parted:
                self.generates = True
                changed = item.parted or item.last_changed
                move = replace(
                    move, predicted=[], predictions=1, share_changed=changed, share_reordered=0
                )
                self.first_changed_token = min(
                    self.first_changed_token, item.steps if changed else math.inf
                )
            self.keys.append(item.key)
            self.changed.append(bool(move.changed or move.broken or move.reordered))
            self.repeats.append(self.repeating)
            if not self.repeating:
                self.tally.count(str(item.number), move)
            if move.changed:
                (self.changed_again if self.repeating else self.changed_at_first).add(item.key)
        self.open = {}

    def _sequences(self) -> Iterable[_OpenItem]:
        """The beams or samples of one prompt are one item, which has changed if any of them has."""
        if not any(item.steps > 1 or item.parted for item in self.open.values()):
            return self.open.values()
        by_prompt: dict[int, _OpenItem] = {}
        for item in self.open.values():
            if (first := by_prompt.setdefault(item.key, item)) is not item:
                self.has_beams = True
                first.parted |= item.parted or item.last_changed
                first.move.largest = max(first.move.largest, item.move.largest)
                first.move.broken |= item.move.broken
        return by_prompt.values()

    def counts(self) -> tuple[tuple[int, int], ...]:
        """Distinct items; then those of one pass, without and with the batches that repeat."""
        keys, changed = np.array(self.keys), np.array(self.changed, bool)
        found = [(len(np.unique(keys)), len(np.unique(keys[changed])))]
        for kept in (~np.array(self.repeats, bool), np.ones(len(keys), bool)) if len(keys) else ():
            passes = int(np.unique(keys[kept], return_counts=True)[1].min())
            found.append((int(kept.sum()) // passes, math.ceil(changed[kept].sum() / passes)))
        return tuple(dict.fromkeys(found))


def compare_records(
    baseline: Path,
    variant: Path,
    *,
    class_axis: int | str | None = None,
    in_order: bool = False,
    by_stage: bool = False,
) -> OutputChanges | None:
    """None if no model was called, or one ran unseen. With `in_order`, the inputs may differ.

    With `by_stage`, or where a script calls another runtime, it says at which stage they part.
    """
    if (baseline / INCOMPLETE).exists() or (variant / INCOMPLETE).exists():
        return None
    with ExitStack() as stack:
        olds, news = (
            [stack.enter_context(closing(RecordReader(p))) for p in sorted(f.glob(f"*{SUFFIX}"))]
            for f in (baseline, variant)
        )
        pairs, unpaired = pair_models(olds, news)
        each, partners = list[tuple[OutputChanges, bool]](), pairs
        is_deployed = by_stage or (in_order and any(r.fact(RUNTIME, None) for r in (*olds, *news)))
        while pairs:  # one of the baseline's models may have several partners
            now = {pair.baseline: pair for pair in reversed(pairs)}
            pairs = [pair for pair in pairs if pair not in now.values()]
            matcher = _Matcher(
                news,
                now,
                class_axis,
                in_order=in_order and len(olds) == len(news),
                is_deployed=is_deployed,
            )
            for number, record in enumerate(olds):
                matcher.follow(record, news[number] if number < len(news) else None)
            each += matcher.changes()
        if not each:
            return None
        found = _of_all_models(each, unpaired)
        if is_deployed:
            found = with_stages(found, [one for one, _ in each], partners, olds, news)
        if warm_up := max(sum(record.warm_up for record in arm) for arm in (olds, news)):
            note = f"The first {warm_up} calls are left out: nothing used their outputs."
            found = replace(found, notes=(*found.notes, note))
        looks = [Inside.from_dict(one) for record in news[:1] for one in record.facts(INSIDE)]
        inside = max(
            looks, key=lambda one: math.inf if one.error is None else one.error, default=None
        )
        if inside:
            return replace(found, layers=inside.layers, inside=replace(inside, layers=()))
        return replace(found, layers=tuple(_layers(olds, news)))


def _of_all_models(each: Sequence[tuple[OutputChanges, bool]], unseen: list[str]) -> OutputChanges:
    """Those of the model whose predictions moved most. With each is whether it gives features."""

    def moved(number: int) -> tuple[bool, float, bool, int]:
        own = each[number][0]
        share = max(own.changed, own.may_have_changed) / (own.predictions or 1)
        return bool(own.predictions), share, bool(own.error) and not own.identical, number

    (found, _), *others = (each[n] for n in sorted(range(len(each)), key=moved, reverse=True))
    for other, gives_features in others:
        if not (other.identical or gives_features or other.share_at_most is not None):
            unseen.append(f"what the code predicts from {other.models[0]}, whose outputs differ")
    note = f"The code calls {len(each)} models. These figures are for {found.models[0]}"
    note += ", whose predictions moved most." if found.predictions else "."
    return replace(
        found,
        models=tuple(dict.fromkeys([*found.models, *(other.models[0] for other, _ in others)])),
        unseen=tuple(unseen),
        notes=(*found.notes, *([note] if others else [])),
    )


class _Matcher:
    def __init__(
        self,
        variant: Sequence[RecordReader],
        pairs: Mapping[str, ModelPair],
        class_axis: int | str | None,
        *,
        in_order: bool,
        is_deployed: bool,
    ) -> None:
        """`pairs` are by the name of the baseline's model."""
        self._variant, self._pairs = variant, pairs
        self._class_axis, self._in_order = class_axis, in_order
        self._is_deployed = is_deployed
        self._models: dict[str, _ModelItems] = {}
        self._partners: list[_Partner | None] = []
        """For each item of the last call."""
        self._reordered = self._by_place = False

    def follow(self, record: RecordReader, counterpart: RecordReader | None) -> None:
        self._partners = []
        for call in record.calls():
            if call.keys and call.model in self._pairs:
                self._partners = self._match(call, counterpart)
                self._add(record, call, self._partners)
        for model in self._models.values():
            model.close()

    def _match(self, call: RecordedCall, counterpart: RecordReader | None) -> list[_Partner | None]:
        following: dict[tuple[RecordReader, int], RecordedCall | None] = {}
        before, found = self._partners, list[_Partner | None]()
        same_items = len(before) == len(call.keys)
        last = next(filter(None, reversed(before)), None)
        if not before and counterpart:
            last = _Partner(counterpart, -1, 0)
        for place, key in enumerate(call.keys):
            own = before[place] if same_items else None
            anchor, options = own if call.continues else own or last, []
            if anchor and (anchor.record, anchor.call) not in following:
                after = anchor.record.next_call(anchor.call, self._pairs[call.model].variant)
                following[anchor.record, anchor.call] = after
            if anchor and (after := following[anchor.record, anchor.call]):
                places = [own.place] if own else [place]
                if after.continues == call.continues and places[0] < len(after.keys):
                    options = [(_Partner(anchor.record, after.number, places[0]), after)]
            found.append(self._choose(call, place, key, options, counterpart))
        return found

    def _choose(
        self,
        call: RecordedCall,
        place: int,
        key: int,
        next_: list[tuple[_Partner, RecordedCall]],
        counterpart: RecordReader | None,
    ) -> _Partner | None:
        model = self._models.get(call.model)
        for partner, other in next_:
            if other.keys[partner.place] == key:
                return partner
            if call.continues and model and (item := model.open.get(place)):
                item.parted = True
        if call.continues:
            return None
        pair, number = self._pairs[call.model], place + (model.given if model else 0)
        for record in self._variant:
            if where := record.find(key, pair.variant):
                in_place = self._in_order and record.keys(pair.variant)[number : number + 1] == [
                    key
                ]
                self._reordered |= bool(next_) and len(self._variant) == 1 and not in_place
                return _Partner(record, *where)
        if self._in_order and pair.same_count and counterpart and len(self._variant) == 1:
            self._by_place = True  # its batches may be cut otherwise
            return _Partner(counterpart, *counterpart.items(pair.variant)[number])
        for partner, other in next_:
            same_tokens = other.tokens[partner.place] == call.tokens[place]
            by_order = self._in_order or (self._partners and same_tokens)
            fits = self._pairs[call.model].same_count or not self._in_order
            if len(other.keys) == len(call.keys) and by_order and fits:
                self._by_place = True
                return partner
        return None

    def _add(
        self, record: RecordReader, call: RecordedCall, partners: Sequence[_Partner | None]
    ) -> None:
        model = self._models.pop(call.model, None) or self._new_model(record, call)
        self._models[call.model] = model  # the last to be called comes last
        matched = {place: partner for place, partner in enumerate(partners) if partner}
        if not call.continues:
            model.close()
            model.unmatched += len(partners) - len(matched)
            model.repeating = (batch := hash(tuple(call.keys))) in model.batches
            model.batches.add(batch)
        outputs = [
            (record.outputs(call.number, place), other.record.outputs(other.call, other.place))
            for place, other in matched.items()
        ]
        if self._is_deployed:
            outputs = [(old, named_like(old, new)) for old, new in outputs]
        moves = model.tally.measure(outputs)
        for place, move in zip(matched, moves, strict=True):
            last_changed = any(old[-1] != new[-1] for old, new in move.predicted)
            if not call.continues:
                number = model.given + place
                model.open[place] = _OpenItem(number, call.keys[place], move, last_changed)
            elif item := model.open.get(place):
                item.steps, item.last_changed = item.steps + 1, last_changed
                item.move.largest = max(item.move.largest, move.largest)
                item.move.broken |= move.broken
                item.move.sampled |= move.sampled
        model.given += 0 if call.continues else len(call.keys)

    def _new_model(self, record: RecordReader, call: RecordedCall) -> _ModelItems:
        uses = record.fact(USES, None)  # None in our own loop, whose predictions are known
        used = {n: Predictor(*use) for n, use in (uses or {}).get(call.model, {}).items()}
        items = {name: kept.form for name, kept in record.outputs(call.number, 0).items()}
        chosen, assumed = predictors(items, used, self._class_axis)
        outside = {n: by_form(n, items[n]) for n in items if used.get(n) == Predictor("outside")}
        unsure = {
            name: one
            for name, one in [*outside.items(), *chosen.items()]
            if one.kind == "largest" and not chosen[name].chosen
        }
        return _ModelItems(
            Tally(
                chosen,
                unsure if uses is not None and self._class_axis is None else {},
                by_channel=self._is_deployed,
            ),
            assumed=assumed,
            gives_features=bool(used) and all(use.kind == "none" for use in used.values()),
        )

    def changes(self) -> Iterator[tuple[OutputChanges, bool]]:
        """Each model's, the last to be called last; and whether its outputs are only features."""
        for name, model in self._models.items():
            found, counts = model.tally.changes(), model.counts()
            later = len(model.changed_again - model.changed_at_first)  # as on other weights
            changes = replace(
                found,
                items=counts[0][0],
                changed=found.changed + later * (found.per == "item"),
                per="sequence" if model.generates else found.per,
                is_one_class=found.is_one_class and not model.generates,
                assumed=model.assumed and not model.generates,
                counts=counts,
                unmatched=model.unmatched + self._pairs[name].surplus,
                reordered=self._reordered,
                by_order=self._in_order and self._by_place,
                models=(shown(name),),
                notes=(*found.notes, *self._notes(model)),
            )
            yield changes, model.gives_features

    def _notes(self, model: _ModelItems) -> Iterator[str]:
        if self._in_order and self._by_place:
            yield "The arms' inputs differ, so items are matched by their order."
        if model.has_beams:
            yield "A prompt counts as changed if any of its beams did, so fewer results may have."
        if model.first_changed_token < math.inf:
            yield (
                f"The first generated token to change is number {model.first_changed_token} of its "
                "sequence. Errors are measured up to each sequence's first changed token."
            )


def _layers(olds: Sequence[RecordReader], news: Sequence[RecordReader]) -> Iterator[Layer]:
    others = {about: sketch for record in news[:1] for about, sketch in record.layers()}
    own = [(about, sketch) for record in olds[:1] for about, sketch in record.layers()]
    several = len({about[0] for about, _ in own}) > 1
    for about, old in own:
        if about in others and np.isfinite(old).all():
            name = f"{shown(about[0])}: {about[2]}" if several else about[2]
            yield Layer(name, finite(relative_error(old, others[about])))
