"""Numbering a process's weights and buffers, and telling which are which of the other arm's."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from runner.analysis.tensors.torch_internals import (
    is_plain,
    name_as_written,
    own_tensors,
    version_of,
)
from runner.instrument.lockstep.measures import sample
from runner.instrument.lockstep.records import NewWeight

_SIGNATURE_VALUES, _ALWAYS_COMPARED = 64, 4096


class Weights:
    """It keeps no model alive. A tensor is found by its place, since a buffer may be replaced."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.buffers: set[int] = set()
        self.unreadable: dict[str, None] = {}
        """Those that are sharded, quantized or otherwise not ordinary tensors."""
        self._places: dict[int, Callable[[], Tensor | None]] = {}
        self._signatures: dict[int, tuple[int, Tensor]] = {}
        self._by_module: weakref.WeakKeyDictionary[nn.Module, dict[str, int]]
        self._by_module = weakref.WeakKeyDictionary()

    def __iter__(self) -> Iterator[tuple[int, Tensor]]:
        for number, place in list(self._places.items()):
            if (tensor := place()) is not None and is_plain(tensor):
                yield number, tensor
            else:
                del self._places[number]
                self._signatures.pop(number, None)

    def get(self, number: int) -> Tensor | None:
        return self._places[number]() if number in self._places else None

    def numbers(self) -> dict[Tensor, int]:
        return {tensor: number for number, tensor in self}

    def of_module(self, module: nn.Module) -> list[int]:
        """Its own parameters."""
        return [n for n in self._by_module.get(module, {}).values() if n not in self.buffers]

    def add_model(self, model: nn.Module) -> dict[int, NewWeight]:
        """Those that have no number yet."""
        known, added = self.numbers(), dict[int, NewWeight]()
        prefix = f"{type(model).__name__}." if self._places and model not in self._by_module else ""
        for path, module in model.named_modules():
            own = self._by_module.setdefault(module, {})
            for leaf, tensor in own_tensors(module).items():
                name = prefix + name_as_written(f"{path}.{leaf}".lstrip("."))
                if tensor is None or is_lazy(tensor) or leaf in own:
                    continue
                if not is_plain(tensor):
                    self.unreadable[name] = None
                    continue
                if tensor not in known:
                    place = _place(weakref.ref(module), leaf)
                    known[tensor] = self._add(name, tensor, place, added)
                own[leaf] = known[tensor]
        return added

    def add_others(self, weights: Iterable[Tensor]) -> dict[int, NewWeight]:
        """For those that an optimizer has, and no model."""
        known, added = self.numbers(), dict[int, NewWeight]()
        for weight in weights:
            if weight not in known and is_plain(weight):
                name = f"a weight of shape {tuple(weight.shape)} outside the model"
                known[weight] = self._add(name, weight, weakref.ref(weight), added, False)
        return added

    def changed(self, *, buffers_only: bool = False) -> dict[int, Tensor]:
        """Since this was last asked. A write through `.data` shows only in the values."""
        found = {}
        for number, tensor in self:
            if number in self.buffers or not buffers_only:
                before, now = self._signatures[number], self.mark_as_seen(number, tensor)
                if before[0] != now[0] or not _same(before[1], now[1]):
                    found[number] = tensor
        return found

    def mark_as_seen(self, number: int, tensor: Tensor) -> tuple[int, Tensor]:
        most = _ALWAYS_COMPARED if tensor.numel() <= _ALWAYS_COMPARED else _SIGNATURE_VALUES
        version = 0 if tensor.is_inference() else version_of(tensor)
        self._signatures[number] = version, sample(tensor, most)
        return self._signatures[number]

    def has_moved(self) -> bool:
        """Whether a weight that needs a gradient has been written to."""
        for number, tensor in self:
            if tensor.requires_grad:
                version, values = self._signatures[number]
                if version != version_of(tensor) or not _same(values, sample(tensor, len(values))):
                    return True
        return False

    def _add(
        self,
        name: str,
        tensor: Tensor,
        place: Callable[[], Tensor | None],
        added: dict[int, NewWeight],
        may_be_a_buffer: bool = True,
    ) -> int:
        number, is_buffer = (
            len(self.names),
            may_be_a_buffer and not isinstance(tensor, nn.Parameter),
        )
        self.names.append(name)
        self.buffers |= {number} if is_buffer else set()
        self._places[number] = place
        self.mark_as_seen(number, tensor)
        added[number] = NewWeight(name, is_buffer, tensor.detach())
        return number


def _place(module: "weakref.ref[nn.Module]", leaf: str) -> Callable[[], Tensor | None]:
    return lambda: own_tensors(alive).get(leaf) if (alive := module()) is not None else None


def _same(one: Tensor, other: Tensor) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    other = other.to(one.device)
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


def match_weights(own: Mapping[int, NewWeight], old: Mapping[int, NewWeight]) -> dict[int, int]:
    """The baseline's number for each of the variant's: by value, then by name, then in order."""
    found: dict[int, int] = {}

    def pair_by(key: Callable[[NewWeight], object]) -> None:
        free: dict[object, list[int]] = {}
        taken = set(found.values())
        for number, weight in old.items():
            if number not in taken and (value := key(weight)) is not None:
                free.setdefault((weight.value.shape, value), []).append(number)
        for number, weight in own.items():
            if number not in found and (same := free.get((weight.value.shape, key(weight)))):
                found[number] = same.pop(0)

    def by_value(weight: NewWeight) -> object:
        values = sample(weight.value, _SIGNATURE_VALUES)
        values = values.real if values.is_complex() else values
        coarse = values.bfloat16().tolist()  # one arm may have cast its weights
        return tuple(coarse) if len(set(coarse)) > 1 else None

    pair_by(by_value)
    # A wrapper adds to every name. A new layer in a Sequential gives old names to other layers.
    ends = [(own[a].name.split("."), old[b].name.split(".")) for a, b in found.items()]
    extra = {len(a) - len(b) for a, b in ends}
    if len(extra) <= 1 and all(a[-len(b) :] == b[-len(a) :] for a, b in ends):
        more = next(iter(extra), 0)
        ours = {id(weight) for weight in own.values()}
        pair_by(lambda w: tuple(w.name.split(".")[max(more if id(w) in ours else -more, 0) :]))
    pair_by(lambda w: (w.is_buffer, by_value(w) or repr(sample(w.value, 1).float().tolist())))
    pair_by(lambda w: (w.is_buffer, w.name.rpartition(".")[2]))
    pair_by(lambda w: w.is_buffer)
    return found
