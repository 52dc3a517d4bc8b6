"""What a script adds to a module after making it: hooks, buffers, and weights that are computed.

Had the script made the replacement in its source, it would have added them to that.
"""

import gc
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from runner.analysis.tensors.torch_internals import (
    HOOKS,
    children,
    copy_parametrizations,
    own_buffers,
    own_tensors,
    pre_hooks,
)

_CONTAINERS = (list, tuple, dict, partial, MethodType, CellType)
own_tensor_names: dict[type, set[str]] = {}
"""For the classes that a rewrite names: the buffers and parameters that their constructors make."""


def computed_weights(module: nn.Module) -> list[str]:
    """Those that `spectral_norm`, `weight_norm`, pruning or a parametrization computes."""
    if is_parametrized(module):
        return list(children(module.get_submodule("parametrizations")))
    stored = dict(module.named_parameters(recurse=False))
    loose = (name for name, value in vars(module).items() if isinstance(value, Tensor))
    return [name for name in loose if f"{name}_orig" in stored or f"{name}_v" in stored]


def carry_additions(old: nn.Module, new: nn.Module, is_derived: Callable[[str], bool]) -> None:
    """`is_derived` tells whether the rewrite computed one of the new weights from the old ones."""
    computed, plain = computed_weights(old), dict(new.named_parameters(recurse=False))
    if not all(name in plain and not is_derived(name) for name in computed):
        computed = []
    for name in computed:
        delattr(new, name)
    if computed and is_parametrized(old):
        copy_parametrizations(old, new)
    vars(new).update({name: vars(old)[name] for name in computed if name in vars(old)})

    own = own_tensor_names.get(type(old))
    for name, tensor in own_tensors(old).items():
        source = name.rpartition("_")[0]
        is_added = own is not None and name not in own and source not in own
        if (source in computed or is_added) and not hasattr(new, name):
            if name in own_buffers(old):
                new.register_buffer(name, tensor, persistent=name in old.state_dict())
            else:
                setattr(new, name, tensor)
    _carry_hooks(old, new, with_torchs=bool(computed))


def _carry_hooks(old: nn.Module, new: nn.Module, *, with_torchs: bool) -> None:
    """Torch's own pre-hooks serve the old weights, and ours mark a module as a replacement."""
    for name in HOOKS:
        hooks, own = getattr(old, name), getattr(new, name)
        are_pre_hooks = hooks is pre_hooks(old)
        left = ("runner.", "torch.") if are_pre_hooks and not with_torchs else ("runner.",)
        kept = {k: h for k, h in hooks.items() if not getattr(h, "__module__", "").startswith(left)}
        if own or not kept or kept != hooks or are_pre_hooks:
            own.update(kept)
        else:  # so that the script can still remove them
            setattr(new, name, hooks)


def holds(new: nn.Module, old: nn.Module) -> bool:
    """Whether the replacement keeps the old module: as a part, or in a list, method or closure."""
    values: list[Any] = [v for m in new.modules() for k, v in vars(m).items() if k not in HOOKS]
    for _ in range(4):
        if new is old or any(value is old for value in values):
            return True
        cells = [c for v in values if isinstance(v, FunctionType) for c in v.__closure__ or ()]
        values = cells + gc.get_referents(*(v for v in values if isinstance(v, _CONTAINERS)))
    return False


def take_the_place_of(old: nn.Module, new: nn.Module) -> nn.Module:
    """Make the old object the replacement, so that all the script's references to it stay right.

    Returns another object, which is the old module as it was.
    """
    was = object.__new__(type(old))
    object.__setattr__(was, "__dict__", vars(old))
    old.__class__ = type(new)
    object.__setattr__(old, "__dict__", vars(new))
    return was
