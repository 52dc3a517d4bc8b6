"""Running other people's code without leaving a trace."""

import copy
import hashlib
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy

T = TypeVar("T")


@contextmanager
def random_state_kept() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextmanager
def buffers_kept() -> Iterator[None]:
    """Undo what calls do to any module's buffers: a function may close over the caller's own."""
    saved: dict[nn.Module, dict[str, tuple[Tensor, Tensor]]] = {}

    def save(module: nn.Module, _: Any) -> None:
        if module not in saved:
            with torch._C.DisableTorchFunction():
                buffers = module.named_buffers(recurse=False)
                saved[module] = {name: (buffer, buffer.clone()) for name, buffer in buffers}

    hook = register_module_forward_pre_hook(save)
    try:
        yield
    finally:
        hook.remove()
        for module, buffers in saved.items():
            for name, (buffer, value) in buffers.items():
                buffer.data = value
                module._buffers[name] = buffer


def weights_fingerprint(model: nn.Module | Iterable[Tensor]) -> str:
    """A fingerprint of the parameters' values, whatever their names, order and memory layout."""
    given = model.parameters() if isinstance(model, nn.Module) else model
    weights = (getattr(p, "_local_tensor", p) for p in given if not is_lazy(p) and not p.is_meta)
    tensors = (p.detach().cpu().contiguous().flatten().view(torch.uint8) for p in weights)
    parts = sorted(hashlib.sha256(tensor.numpy().data).digest() for tensor in tensors)
    return hashlib.sha256(b"".join(parts)).hexdigest()[:24]


def copy_module(module: T) -> T:
    """`deepcopy`, which by itself refuses a kept activation, such as weight_norm leaves."""
    inner = module.modules() if isinstance(module, nn.Module) else ()
    loose = [value for part in inner for value in vars(part).values() if isinstance(value, Tensor)]
    return copy.deepcopy(module, {id(t): t.detach().clone() for t in loose if not t.is_leaf})
