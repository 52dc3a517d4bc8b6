"""Fingerprints of what a process does, which tell whether two runs did the same."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from runner.analysis.tensors.torch_internals import is_making_a_graph, is_plain, modes_off
from runner.analysis.tensors.values import weights_fingerprint, weights_fingerprints
from runner.cache.fingerprints import fingerprint
from runner.instrument.events import Call, Observer
from runner.instrument.spec import FIRST_STEPS

_MOST_OPS = 200_000
_MOST_NUMBERS = 1 << 16
_MODELS_HASHED = 8


class Fingerprints(Observer):
    """All ops of the first steps are traced, and then one forward pass in each mode."""

    def start(self) -> None:
        self._start, self._ops = Digest(), Digest()
        self._first: dict[str, str] = {}
        self._modes: set[tuple[bool, bool]] = set()
        self._ops_traced = self._updates = 0
        self._has_early_weights = False
        # Few digits, since a number in a step may have been computed, and so hold rounding noise.
        self._trace_step, self._trace_pass = partial(self._trace, 3), partial(self._trace, 17)
        self.forked()

    def forked(self) -> None:
        self._numbers: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
        self._weights: list[list[str]] = []
        """The fingerprints of the first few models, at their first call and when last seen."""
        self._models_seen = 0

    def new_model(self, model: nn.Module, weights_before_swaps: set[Tensor]) -> None:
        if not self._weights:
            self._first = {
                "initial_weights": weights_fingerprint(weights_before_swaps),
                "random_state": fingerprint(torch.get_rng_state().numpy().tobytes()),
            }
            self._start.add(self._first)
        self._models_seen += 1
        if len(self._weights) < _MODELS_HASHED:
            self._numbers[model] = len(self._weights)
            self._weights.append([])
            self._hash_weights([*self.tap.in_use, model])
        elif self._models_seen.bit_count() == 1:  # a script may copy its model at every step
            self._hash_weights(self.tap.in_use)

    def before_call(self, call: Call) -> None:
        gradients, steps = torch.is_grad_enabled(), self.tap.steps
        data = [tensor for tensor in call.inputs if not tensor.requires_grad]
        if gradients and steps < FIRST_STEPS:
            self._start.add_tensors(data)
        if self._numbers.get(call.model) == 0 and self.tap.calls.bit_count() == 1:
            self._ops.add_tensors(data)

    def around_call(self, call: Call, compute: Callable[[], Any]) -> Any:
        gradients, ops = torch.is_grad_enabled(), self.tap.ops
        # A runtime compiles or exports the model, and jit.trace compares two passes exactly.
        may_trace = not (self.spec.runtime or self.tap.is_compiling or is_making_a_graph())
        is_early = self.tap.steps < FIRST_STEPS - 1 and self._ops_traced < _MOST_OPS
        ops.listen(self._trace_step, on=may_trace and gradients and is_early)
        if not may_trace or (mode := (call.module.training, gradients)) in self._modes:
            return compute()
        self._modes.add(mode)
        traced, self._ops_traced = self._ops_traced, 0  # each pass has a limit of its own
        ops.listen(self._trace_pass)
        try:
            return compute()
        finally:
            ops.listen(self._trace_pass, on=False)
            self._ops_traced = traced

    def before_backward(self, roots: Sequence[Tensor], *, keeps_graph: bool) -> None:
        # Under accumulation, the first backward passes come before any update.
        is_due = self._updates >= FIRST_STEPS - 1 and not self._has_early_weights
        if is_due or self.tap.steps == FIRST_STEPS:
            self._has_early_weights |= is_due
            weights = weights_fingerprints(self.tap.in_use)
            self._first["early_weights"] = fingerprint(weights)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._updates += 1
        for group in optimizer.param_groups:
            self._ops.add([v for v in group.values() if isinstance(v, int | float | tuple)])

    def report(self, *, ended: bool) -> dict[str, Any]:
        if ended:
            with suppress(RuntimeError):  # a device that has failed cannot be asked
                self._hash_weights(
                    self.tap.in_use if self._models_seen <= _MODELS_HASHED else self._numbers
                )
        return self._first | {
            "start": str(self._start),
            "ops": fingerprint(
                [str(self._ops), self.tap.calls, self.tap.steps, self.tap.compile_calls]
            ),
            "final_weights": fingerprint([last for _, last in self._weights]),
            "trained": any(first != last for first, last in self._weights),
        }

    def _hash_weights(self, models: Iterable[nn.Module]) -> None:
        known = [model for model in models if model in self._numbers]
        for model, now in zip(known, weights_fingerprints(known), strict=True):
            own = self._weights[self._numbers[model]]
            own[:] = [*(own[:1] or [now]), now]

    def _trace(self, digits: int, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Adds an op to the digest, with its dtype and those arguments that are not tensors."""
        if self._ops_traced < _MOST_OPS:
            self._ops_traced += 1
            plain = [
                f"{value:.{digits}g}" if isinstance(value, float) else value
                for value in (*args, *kwargs.values())
                if isinstance(value, int | float | str | torch.dtype)
            ]
            with modes_off():
                dtype = result.dtype if isinstance(result, Tensor) else ""
            self._ops.add(f"{getattr(function, '__name__', '')}{plain}{dtype}")


class Digest:
    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, value: object) -> None:
        self._hash.update(value if isinstance(value, bytes) else repr(value).encode())

    def add_tensors(self, tensors: Iterable[Tensor]) -> None:
        for tensor in filter(is_plain, tensors):
            flat = tensor.detach().flatten()
            sampled = flat[:: len(flat) // _MOST_NUMBERS | 1].cpu().contiguous()
            self.add(sampled.clone().view(torch.uint8).numpy().tobytes())

    def __str__(self) -> str:
        return self._hash.hexdigest()[:24]
