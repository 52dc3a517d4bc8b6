"""Walking nested values, and reading any kind of tensor without changing it."""

import hashlib
import math
from collections import OrderedDict, UserDict, deque, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

import runner
from runner.analysis.outputs.module_recorder import ModuleRecorder
from runner.analysis.tensors.distances import relative_error
from runner.analysis.tensors.matching import match_by_value
from runner.analysis.tensors.values import as_array, same_values, weights_fingerprint
from runner.analysis.tensors.walking import leaves, leaves_with_paths, map_tensors, tensors_in

Two = namedtuple("Two", "a b")


@dataclass(frozen=True, slots=True)
class Record:
    a: Any
    b: Any


class OwnDict(dict):
    def __init__(self, a, b):
        super().__init__(a=a, b=b)


class Packed(torch.Tensor):
    """Like torchao's weights, it stores integers and a scale, and supports hardly any op."""

    def __new__(cls, values):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)

    def __init__(self, values):
        self.integers, self.scale = (values * 8).to(torch.int8), torch.tensor(0.125)

    def __tensor_flatten__(self):
        return ["integers", "scale"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


CONTAINERS = {
    "tuple": (lambda a, b: (a, b), [None, None]),
    "list": (lambda a, b: [a, b], [None, None]),
    "deque": (lambda a, b: deque([a, b]), [None, None]),
    "result of max": (lambda a, b: torch.return_types.max((a, b)), [None, None]),
    "dict": (lambda a, b: {"a": a, "b": b}, ["a", "b"]),
    "ordered": (lambda a, b: OrderedDict(a=a, b=b), ["a", "b"]),
    "own dict": (OwnDict, ["a", "b"]),
    "user dict": (lambda a, b: UserDict(a=a, b=b), ["a", "b"]),
    "read-only": (lambda a, b: MappingProxyType({"a": a, "b": b}), ["a", "b"]),
    "named tuple": (Two, ["a", "b"]),
    "dataclass": (Record, ["a", "b"]),
}
KINDS = {
    "plain": lambda x: x,
    "bfloat16": lambda x: x.bfloat16(),
    "complex": lambda x: (x * 1j).conj(),
    "one value": lambda x: x[:1, 1],
    "sparse": lambda x: x.to_sparse(),
    "compressed": lambda x: x.to_sparse_csr(),
    "nested": lambda x: torch.nested.nested_tensor([x[0], x[1, :2]]),
    "quantized": lambda x: torch.quantize_per_tensor(x, 0.5, 0, torch.qint8),
    "subclass": Packed,
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_every_walk_meets_the_same_tensors(kind):
    make, names = CONTAINERS[kind]
    value = [make(torch.tensor(1), torch.tensor(2)), "text", None]
    assert tensors_in(value) == [1, 2] and leaves(value) == [1, 2, "text", None]
    assert [path[-1].name for path, _ in leaves_with_paths(value)][:2] == names
    doubled = map_tensors(lambda x: 2 * x, value)
    assert type(doubled[0]) is type(value[0]) and leaves(doubled) == [2, 4, "text", None]
    assert tensors_in(value) == [1, 2]


def test_other_objects_are_opened_only_if_asked():
    value = SimpleNamespace(a=1, cache=[2])
    assert leaves(value) == [value]
    found = leaves_with_paths(value, objects=True, skip=lambda _, part: isinstance(part, list))
    assert [(path[0].name, leaf) for path, leaf in found] == [("a", 1)]


def test_a_cycle_or_a_config_that_raises_ends_no_walk():
    value = [torch.tensor(1), OmegaConf.create({"unset": "???"})]
    value.append(Record(value, torch.Size([2])))
    assert tensors_in(value) == [1] and len(list(leaves_with_paths(value))) == 3
    assert map_tensors(torch.neg, value)[0] == -1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_any_kind_of_tensor_is_told_from_another(kind):
    one, same, other = (KINDS[kind](torch.arange(6.0).view(2, 3) * n) for n in (1, 1, 2))
    assert same_values(one, same) and not same_values(one, other)
    assert weights_fingerprint([one]) == weights_fingerprint([same]) != weights_fingerprint([other])
    assert not same_values(one, torch.ones(2, 3))


def test_the_fingerprint_is_that_of_the_weights_bytes():
    weights = [torch.arange(6.0).view(2, 3).t(), torch.zeros(0), torch.tensor(2)]
    digests = sorted(hashlib.sha256(x.numpy().tobytes()).digest() for x in weights)
    assert weights_fingerprint(weights) == hashlib.sha256(b"".join(digests)).hexdigest()[:24]


def test_a_weight_that_was_read_can_be_freed_and_read_again():
    model = nn.Linear(2, 2)
    weights_fingerprint(model), as_array(model.weight)
    model.weight.untyped_storage().resize_(0)  # as FSDP does
    assert weights_fingerprint(model) == weights_fingerprint([model.bias])
    assert weights_fingerprint(nn.LazyLinear(2)) == weights_fingerprint([])


@pytest.mark.parametrize("make", [torch.tensor, np.array])
@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ([3.0, 4.0], [3.0, 5.0], 0.2),
        ([3.0, 4.0, math.nan], [3.0, 5.0, math.nan], 0.2),
        ([3.0, 4.0, math.nan], [3.0, 5.0, math.inf], math.inf),
        ([3.0, 4.0], [3.0, math.nan], math.inf),
        ([3.0, 4.0], [3.0], math.inf),
        ([0.0], [2.0], 1),
        ([], [], 0),
    ],
)
def test_relative_errors_by_hand(make, old, new, error):
    assert relative_error(make(old), make(new)) == pytest.approx(error)


def test_weights_are_matched_by_name_and_else_by_value():
    one, two = torch.arange(2.0), torch.arange(3.0)
    own, others = {"a.weight": one, "b": two}, {"c.weight": one.clone(), "b": -two}
    assert match_by_value(own, others) == {"a.weight": "c.weight"}


def test_diff_differentiates_through_a_dataclass():
    def cut(given):
        return Record(given.a.detach() * given.b, None)

    inputs = (Record(torch.randn(4), torch.randn(4)),)
    found = runner.diff(lambda given: Record(given.a * given.b, None), cut, inputs)
    assert found.kind == "different" and "gradient is cut off" in found.cause


def test_recording_leaves_the_models_outputs_resizable(tmp_path):
    model, x = nn.Linear(2, 2), torch.ones(3, 2)
    returned, outputs = ModuleRecorder(tmp_path).call(
        "model", model, lambda: Record(model(x), {"past_keys": x}), (x,), {}
    )
    assert list(outputs) == ["a"]
    assert returned.a.untyped_storage().resizable() and x.untyped_storage().resizable()
