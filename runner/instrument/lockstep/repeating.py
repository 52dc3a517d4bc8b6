"""Making a call again, in a way that leaves no trace in the run."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from runner.analysis.tensors.torch_internals import is_plain, modes_on
from runner.analysis.tensors.walking import map_tensors
from runner.instrument.lockstep import calls
from runner.instrument.lockstep.records import RandomState
from runner.instrument.lockstep.step_watcher import LiveCall, StepWatcher


@contextmanager
def leaving_no_trace(watcher: StepWatcher) -> Iterator[None]:
    """Weights may be given other `.data` meanwhile. Gradients begin empty."""
    state = calls.random_state()
    saved = [
        (tensor, tensor.data, tensor.grad if tensor.is_leaf else None)
        for _, tensor in watcher.weights
    ]
    buffers = {n: (x, x.clone()) for n, x in watcher.weights if n in watcher.weights.buffers}
    for tensor, _, gradient in saved:
        if gradient is not None:
            tensor.grad = None
    before, watcher.is_repeating = watcher.is_repeating, True
    try:
        with watcher.tap.within_a_model(), torch.inference_mode(False):
            yield
    finally:
        watcher.is_repeating = before
        for tensor, data, gradient in saved:
            if tensor.requires_grad and tensor.is_leaf:
                tensor.data, tensor.grad = data, gradient
            elif not tensor.is_inference():
                tensor.data = data
        for number, (_, values) in buffers.items():
            now = watcher.weights.get(number)
            if now is not None and now.shape == values.shape and not now.is_inference():
                now.data.copy_(values)
        torch.clear_autocast_cache()
        calls.set_random_state(state)


@contextmanager
def in_modes(model: nn.Module, training: Mapping[str, bool]) -> Iterator[None]:
    modules = [
        (m, m.training, training[path])
        for path, m in calls.named_modules(model)
        if path in training and hasattr(m, "training")
    ]
    for module, _, wanted in modules:
        module.training = wanted
    try:
        yield
    finally:
        for module, before, _ in modules:
            module.training = before


@contextmanager
def as_at_the_call(live: LiveCall, state: RandomState, *, gradients: bool) -> Iterator[Any]:
    """Gives new copies of its arguments."""
    calls.set_random_state(state)
    with ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(gradients))
        for device in {"cpu", *live.autocast, *calls.autocast_dtypes()}:
            dtype = live.autocast.get(device)
            stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
        arguments = map_tensors(lambda x: x.clone() if is_plain(x) else x, live.arguments)
        yield arguments


def call_again(watcher: StepWatcher, live: LiveCall, training: Mapping[str, bool]) -> LiveCall:
    """Without gradients, and with its modules in these modes."""
    with (
        leaving_no_trace(watcher),
        in_modes(live.call.module, training),
        as_at_the_call(live, live.record.random_before, gradients=False) as arguments,
    ):
        record = calls.begin_record(live.call, watcher.weights)
        record.inputs, record.is_inner, record.is_ours = live.record.inputs, False, True
        again = replace(live, record=record, outputs={}, inner_outputs=set())
        watcher.compute(again, *arguments)
    return again


def in_eval_mode(watcher: StepWatcher, lives: list[LiveCall]) -> Iterator[LiveCall]:
    """The step's calls again, as an evaluation would make them. Not every model can be."""
    for live in lives:
        if live.record.trained and not (live.record.is_inner or live.call.is_split):
            try:
                yield call_again(watcher, live, dict.fromkeys(live.record.modules, False))
            except Exception:
                return


def forward(live: LiveCall, arguments: Any) -> Any:
    with modes_on():
        return live.compute(*arguments)


def set_values(tensor: Tensor, values: Tensor) -> None:
    """Autograd is not told, so that a graph which the script has kept stays usable."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(values)
