"""Recording one call of a model: its inputs, modules, layers, outputs and random state."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.parallel import DistributedDataParallel

from runner.analysis.tensors.gpus import allows_tf32, gpus_in_use
from runner.analysis.tensors.torch_internals import (
    is_plain,
    modes_off,
    name_as_written,
    running_modules,
)
from runner.analysis.tensors.values import dtype_name
from runner.analysis.tensors.walking import leaves_with_paths, tensors_in
from runner.cache.origins import is_users
from runner.instrument.events import Call
from runner.instrument.lockstep.measures import coarsest, precision_of, sample, sample_by_row
from runner.instrument.lockstep.records import (
    CallRecord,
    Layer,
    ModuleRecord,
    RandomState,
    Settings,
)
from runner.instrument.lockstep.weights import Weights

_VALUES_A_ROW, _MOST_LAYERS = 64, 2000
LAST_LAYER = "the last layer's output"
"""Stands for the outputs of a model that returns only its loss."""


def begin_record(call: Call, weights: Weights) -> CallRecord:
    modules, numbers = {}, set[int]()
    for path, module in named_modules(call.module):
        numbers.update(own := weights.of_module(module))
        settings = plain_settings(vars(module).items())
        training = settings.pop("training", False)
        first = weights.get(min(own)) if own else None
        values = None if first is None else sample(first, _VALUES_A_ROW)
        modules[path] = ModuleRecord(
            type(module).__name__, training, min(own, default=None), settings, values
        )
    inputs = named_inputs(call)
    whole = type(call.model).__name__
    return CallRecord(
        name=".".join(filter(None, (whole, call.part, call.method))),
        lines=script_lines(),
        weights=frozenset(numbers),
        modules=modules,
        inputs={name: tensor.detach().clone() for name, tensor in inputs.items()},
        is_inner=any(tensor.grad_fn for tensor in inputs.values()),
        has_graph=torch.is_grad_enabled(),
        random_before=random_state(),
        through_ddp=any(isinstance(m, DistributedDataParallel) for m in running_modules()),
    )


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name_as_written(path), module) for path, module in model.named_modules())


def plain_settings(items: Iterable[tuple[str, Any]]) -> Settings:
    def is_simple(value: Any) -> bool:
        if type(value) in (tuple, list):
            return len(value) < 8 and all(map(is_simple, value))
        return type(value) in (bool, int, float, str, type(None))

    return {name: value for name, value in items if name[0] != "_" and is_simple(value)}


def named_inputs(call: Call) -> dict[str, Tensor]:
    """Under the names of the parameters, however they were passed."""
    names: list[str] = []
    with suppress(TypeError, ValueError, AttributeError):
        method = getattr(call.module, call.method or "forward")
        parameters = inspect.signature(method).parameters.values()
        names = [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
    names += [f"input {number}" for number in range(len(names), len(call.args))]
    return by_name(dict(zip(names, call.args, strict=False)) | call.kwargs, "input")


def by_name(value: Any, unnamed: str) -> dict[str, Tensor]:
    """Those with values along some axis. A scalar is a setting or a loss."""
    found: dict[str, Tensor] = {}
    for path, leaf in leaves_with_paths(value):
        if isinstance(leaf, Tensor) and is_plain(leaf) and leaf.ndim and leaf.numel():
            name = (path[-1].name if path else None) or unnamed
            if all(leaf is not other for other in found.values()) or unnamed == "input":
                found[f"{name} {len(found)}" if name in found else name] = leaf
    return found


def script_lines() -> tuple[str, ...]:
    lines = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if is_users(frame):
            lines.append(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")
        frame = frame.f_back
    return tuple(lines)


def random_state() -> RandomState:
    states = {"cpu": torch.get_rng_state()}
    states |= {"cuda": torch.cuda.get_rng_state()} if gpus_in_use() else {}
    return {device: state.numpy().tobytes() for device, state in states.items()}


def set_random_state(states: RandomState) -> None:
    for device, state in states.items():
        if device == "cpu" or gpus_in_use():
            setter: Any = torch.set_rng_state if device == "cpu" else torch.cuda.set_rng_state
            setter(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def autocast_dtypes() -> dict[str, torch.dtype]:
    enabled = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return {device: torch.get_autocast_dtype(device) for device in enabled}


class LayerWatcher:
    def __init__(self, model: nn.Module, change: Callable[[Tensor], Tensor] | None = None) -> None:
        """Each layer's output is replaced by what `change` makes of it."""
        self._paths = {module: path for path, module in named_modules(model) if path}
        self._change, self.layers = change, list[Layer]()
        self.last: Tensor | None = None
        self.is_channels_last = False

    @contextmanager
    def watching(self, *, on: bool) -> Iterator[None]:
        """A hook on the modules themselves would turn off their fast paths."""
        hook = register_module_forward_hook(self._hear) if on else None
        try:
            yield
        finally:
            if hook:
                hook.remove()

    def _hear(self, module: nn.Module, _: Any, returned: Any) -> Any:
        if module not in self._paths:
            return None
        with modes_off():
            output = next(iter(tensors_in(returned)), None)
            if output is None or not (is_plain(output) and output.is_floating_point()):
                return None
            if not (output.ndim and output.numel()):
                return None
            self.is_channels_last |= output.ndim > 3 and output.stride(1) < output.stride(-1)
            is_changed = self._change and output is returned
            output = self.last = self._change(output) if self._change and is_changed else output
            if len(self.layers) < _MOST_LAYERS:
                values = sample_by_row(output, _VALUES_A_ROW)
                self.layers.append(Layer(self._paths[module], tuple(output.shape), values))
            return output if is_changed else None


def outputs_of(returned: Any, watcher: LayerWatcher) -> dict[str, Tensor]:
    outputs = by_name(returned, "output")
    outputs = {name: x for name, x in outputs.items() if x.is_floating_point()} or outputs
    return {LAST_LAYER: watcher.last} if not outputs and watcher.last is not None else outputs


def end_record(record: CallRecord, returned: Any, watcher: LayerWatcher) -> dict[str, Tensor]:
    """Gives the outputs themselves, of which the record has copies."""
    outputs = outputs_of(returned, watcher)
    record.outputs = {name: tensor.detach().clone() for name, tensor in outputs.items()}
    record.layers, record.random_after = watcher.layers, random_state()
    record.is_channels_last = watcher.is_channels_last
    computed = [*outputs.values(), *(layer.sample for layer in watcher.layers)]
    precisions = [precision_of(*computed), *map(dtype_name, autocast_dtypes().values())]
    if gpu := next((tensor.device for tensor in computed if tensor.is_cuda), None):
        convolves = any("Conv" in module.kind for module in record.modules.values())
        if allows_tf32("matmul") or (convolves and allows_tf32("conv")):
            precisions += ["tf32"] * (torch.cuda.get_device_capability(gpu)[0] >= 8)
    record.precision = coarsest(*precisions)
    return outputs


def upstream_of(tensors: Iterable[Tensor]) -> set[Any]:
    """The autograd nodes whose outputs went into these."""
    waiting, seen = [tensor.grad_fn for tensor in tensors if tensor.grad_fn], set[Any]()
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                waiting.append(node)
    return seen
