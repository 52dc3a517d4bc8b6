"""Every value that a PyTorch model computes in one call, and its weights, to be found by value."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.weak import WeakIdKeyDictionary

from runner.analysis.errors import InputError
from runner.analysis.numerics.difference import ROOT
from runner.analysis.outputs.torch_calls import as_arrays
from runner.analysis.tensors.channels import error_of
from runner.analysis.tensors.distances import Array
from runner.analysis.tensors.gpus import without_default_tf32
from runner.analysis.tensors.torch_internals import decomposition_of, dispatching
from runner.analysis.tensors.values import as_array
from runner.analysis.tensors.walking import tensors_by_name, tensors_in
from runner.runtimes.exporting import TorchCall
from runner.runtimes.interface import glimpse

_MOST_VALUES, _SAMPLED = 1 << 29, 256
_CLAMPS = {
    "relu": (0, np.inf),
    "hardtanh": (-1, 1),
    "clamp": (-np.inf, np.inf),
    "clamp_min": (0, np.inf),
}
_IN_PARTS = {"addmm", "gelu", "native_layer_norm", "silu"}
"""Exporters write these as several nodes, so the values within them are kept too."""


@dataclass(frozen=True, eq=False)
class ModelValue:
    number: int
    place: str
    what: str
    """The op that computed it, or a weight's name."""
    array: Array
    sample: Array


class Index:
    """Arrays of the model's, by their sizes."""

    def __init__(self) -> None:
        self._by_size, self._count = defaultdict[int, list[ModelValue]](list), 0

    def add(self, place: str, what: str, array: Array, size: int | None = None) -> ModelValue:
        self._count += 1
        value = ModelValue(self._count, place, what, array, _sample(array))
        self._by_size[size or array.size].append(value)
        return value

    @np.errstate(all="ignore")
    def nearest(self, array: Array, size: int | None = None) -> list[tuple[float, ModelValue]]:
        """All of its size, each with a sample's relative error, the nearest first."""
        if not (known := self._by_size.get(size or array.size)):
            return []
        samples = np.stack([one.sample for one in known])
        errors, norms = (np.linalg.norm(x, axis=1) for x in (samples - _sample(array), samples))
        relative = np.where(errors > 0, errors / norms, 0).tolist()
        return sorted(zip(relative, known, strict=True), key=lambda pair: pair[0])


class ModelValues:
    def __init__(self, call: TorchCall, eps: float, *, whole: bool) -> None:
        """Unless `whole`, only a `glimpse` of each value is kept."""
        self.values, self.weights, self._whole = Index(), Index(), whole
        self.modules = {name or ROOT for name, _ in call.model.named_modules()}
        self.eps = max(eps, torch.finfo(torch.float32).eps)
        """That of the coarsest dtype."""
        self.clamps: dict[ModelValue, tuple[float, float]] = {}
        """The least and the most of each value that a ReLU or a clamp gave."""
        self.epsilons = defaultdict[str, set[float]](set)
        """Those of each module's normalisations."""
        self.rounding = defaultdict[str, float](float)
        """By how much an op of each module differs from its own form in parts."""
        self._running, self._kept = [ROOT], 0
        self._fixed: Any = WeakIdKeyDictionary()
        self._convolved: Any = WeakIdKeyDictionary()
        for name, weight in (*call.model.named_parameters(), *call.model.named_buffers()):
            self._fixed[weight] = True
            if whole and weight.is_floating_point():
                self._add_weight(name.rpartition(".")[0] or ROOT, name, weight)
        with _op_by_op(call.model, self._running), dispatching(self._compute):
            returned = call.result()
        self.outputs = as_arrays(tensors_by_name(returned, "output"))
        if self._kept > _MOST_VALUES:
            raise InputError("the model's values on one batch take over 2 GB")

    def _add_weight(self, place: str, name: str, weight: Tensor) -> None:
        array = as_array(weight, is_ours=False)
        for form in (array, array.T) if array.ndim == 2 else (array,):
            self.weights.add(place, name, form)

    def _compute(self, op: Any, args: Any, kwargs: Any, within: str = "") -> Any:
        name, given = (
            op.overloadpacket.__name__.strip("_").removeprefix("safe_"),
            tensors_in((args, kwargs)),
        )
        in_parts: list[Tensor] = []
        if self._whole and not within and name in _IN_PARTS and (parts := decomposition_of(op)):
            with suppress(Exception), dispatching(partial(self._compute, within=name)):
                in_parts = tensors_in(parts(*args, **kwargs))[:1]
        result = op(*args, **kwargs)
        for x in in_parts:
            error = error_of(as_array(tensors_in(result)[0]), as_array(x)).overall
            self.rounding[self._running[-1]] = max(error, self.rounding[self._running[-1]])
        if name.startswith("native_") and "norm" in name and isinstance(args[-1], float):
            self.epsilons[self._running[-1]].add(args[-1])
        if name == "convolution":
            self._convolved[result] = self._running[-1], *args[1:3]
        elif "batch_norm" in name and self._whole and args[0] in self._convolved:
            with suppress(RuntimeError, TypeError):  # it keeps no statistics, or is transposed
                self._fold(*self._convolved[args[0]], *args[1:5], eps=args[-1])
        is_fixed = op.is_view and all(x in self._fixed for x in given)
        for x in tensors_in(result):
            if is_fixed:
                self._fixed[x] = True
            elif x.is_floating_point() and x.layout == torch.strided and x.numel():
                if not (op.is_view and x.is_contiguous() and _is_whole(given[0], x)):
                    self._keep(within or name, x, _bounds(name, args))
        return result

    def _keep(self, op: str, x: Tensor, bounds: tuple[float, float] | None) -> None:
        self.eps = max(self.eps, torch.finfo(x.dtype).eps)
        array = as_array(x) if self._whole else glimpse(as_array(x))[1]
        self._kept += array.size
        if self._kept <= _MOST_VALUES:
            kept = self.values.add(self._running[-1], op.removeprefix("native_"), array, x.numel())
            self.clamps |= {kept: bounds} if bounds else {}

    def _fold(self, place: str, weight: Tensor, bias: Any, *norm: Any, eps: float) -> None:
        """A convolution's weights with its batch norm in them, as exporters write them."""
        gain, shift, mean, variance = norm
        scale = (1 if gain is None else gain) / (variance + eps).sqrt()
        bias = ((0 if bias is None else bias) - mean) * scale + (0 if shift is None else shift)
        weight = weight * scale.view(-1, *[1] * (weight.ndim - 1))
        for kind, folded in (("weight", weight), ("bias", bias)):
            self._add_weight(place, f"{place}.{kind}, with its batch norm folded in", folded)

    def module_named(self, name: str) -> str | None:
        """A file's names may begin with those of wrappers."""
        parts = name.split(".")
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        return next((ending for ending in endings if ending in self.modules), None)


def _bounds(op: str, args: Any) -> tuple[float, float] | None:
    if op not in _CLAMPS:
        return None
    given = zip((*args[1:], None, None), _CLAMPS[op], strict=False)
    low, high = (x if isinstance(x, int | float) else default for x, default in given)
    return low, high


def _is_whole(base: Tensor, view: Tensor) -> bool:
    return base.is_contiguous() and base.numel() == view.numel()


@contextmanager
def _op_by_op(model: nn.Module, running: list[str]) -> Iterator[None]:
    """With no fused attention, and with the names of the running modules kept in `running`."""

    def enter(name: str, *_: Any) -> None:
        running.append(name)

    def leave(*_: Any) -> None:
        running.pop()

    with ExitStack() as stack, sdpa_kernel(SDPBackend.MATH), without_default_tf32():
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        for name, module in model.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(partial(enter, name)))
                stack.enter_context(module.register_forward_hook(leave, always_call=True))
        yield


def _sample(array: Array) -> Array:
    """At the same places for any shape. A mask's huge values would hide the others."""
    places: Sequence[int] | Array = np.arange(min(array.size, _SAMPLED)) * 1_000_003 % array.size
    values = np.asarray(array.flat[places], float)
    return np.where(np.isfinite(values) & (values > -1e4), values, 0)
