"""Seeding, copying and restoring state, so that running the user's code changes nothing."""

import copy
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from ..tensors.gpus import gpus_in_use
from ..tensors.torch_internals import modes_off, modes_on, own_buffers

T = TypeVar("T")


@contextmanager
def random_state_kept() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus_in_use()):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def seed_generators_in_use(seed: int) -> None:
    """For thousands of calls: `torch.manual_seed` formats a stack for each device not yet begun."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


@contextmanager
def buffers_kept() -> Iterator[Callable[[], None]]:
    """Undo what calls do to any module's buffers: a function may close over the caller's own.

    It gives a function that ends the slow search for modules that have not been called yet.
    """
    saved: dict[nn.Module, dict[str, tuple[Tensor, Tensor]]] = {}

    def save(module: nn.Module, _: Any) -> None:
        if own_buffers(module) and module not in saved:
            with modes_off():
                buffers = module.named_buffers(recurse=False)
                saved[module] = {name: (buffer, buffer.clone()) for name, buffer in buffers}

    hook = register_module_forward_pre_hook(save)
    try:
        yield hook.remove
    finally:
        hook.remove()
        for module, buffers in saved.items():
            for name, (buffer, value) in buffers.items():
                buffer.data = value
                own_buffers(module)[name] = buffer


def copy_module(module: T, shared: Iterable[Tensor] = ()) -> T:
    """`deepcopy`, which by itself refuses a kept activation, such as weight_norm leaves.

    The `shared` weights keep their memory, so nothing may write to them.
    """
    inner = module.modules() if isinstance(module, nn.Module) else ()
    loose = [value for part in inner for value in vars(part).values() if isinstance(value, Tensor)]
    made: dict[int, Any] = {id(t): t.detach().clone() for t in loose if not t.is_leaf}
    for weight in shared:
        if type(weight) is nn.Parameter and not weight.is_inference():
            made[id(weight)] = nn.Parameter(weight.data, weight.requires_grad)
    return copy.deepcopy(module, made)


def copy_values(value: T, change: Callable[[Tensor], Tensor] = Tensor.detach) -> T:
    """`deepcopy` of anything that holds activations, with `change` made to each."""
    with modes_on(), _Copying(change):
        return copy.deepcopy(value)


class _Copying(TorchFunctionMode):
    def __init__(self, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._change = change

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with modes_off():
            if func is Tensor.__deepcopy__:
                return self._change(args[0].detach().clone())
            return func(*args, **kwargs or {})
