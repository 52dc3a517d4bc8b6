"""Building a module's replacement so that pairing holds."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from runner.analysis.errors import InputError
from runner.analysis.numerics.state import copy_module, random_state_kept
from runner.analysis.tensors.torch_internals import HOOKS, pre_hooks
from runner.analysis.tensors.values import same_values


def build_replacement(
    old: nn.Module, build: Callable[[nn.Module], Any], name: str, model: nn.Module
) -> nn.Module | None:
    """`build(old)` with the old weights, device and mode, or None if `build` leaves `old` alone."""
    before = named_tensors(old)
    pristine = copy_module(old)
    with random_state_kept():
        try:
            new = build(old)
        except Exception as error:
            raise InputError(
                f"{name} raised {type(error).__name__}: {error}. It is called with the old "
                f"{type(old).__name__} module alone, and must return the new module."
            ) from error
    if new is NotImplemented:
        return None
    if not isinstance(new, nn.Module):
        raise InputError(f"{name} returned {type(new).__name__}; it must return a torch module.")

    like = next(chain(old.parameters(), model.parameters()), None)
    kept = {id(tensor) for tensor in before.values()}
    for tensor in named_tensors(new).values():
        if like is not None and id(tensor) not in kept:
            dtype = like.dtype if tensor.is_floating_point() and like.is_floating_point() else None
            if (tensor.device, tensor.dtype) != (like.device, dtype or tensor.dtype):
                tensor.data = tensor.data.to(like.device, dtype)
    _keep_weights(before, new, _derived(pristine, build))
    if (weights := list(old.parameters())) and not any(w.requires_grad for w in weights):
        new.requires_grad_(False)
    if old not in set(new.modules()):
        _keep_hooks(old, new)
    existing = set(old.modules())
    for module in new.modules():
        if module not in existing:
            module.training = old.training
    return new


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(), module.named_buffers()))


def loose_tensors(module: nn.Module) -> Iterator[Tensor]:
    """Tensors kept as plain attributes, neither parameters nor buffers."""
    return (v for m in module.modules() for v in vars(m).values() if isinstance(v, Tensor))


def _keep_hooks(old: nn.Module, new: nn.Module) -> None:
    """A script sets them to collect features or change inputs, and may remove them again."""
    for name in HOOKS:
        hooks, own = getattr(old, name), getattr(new, name)
        # Torch's own pre-hooks, as of `weight_norm`, serve the old weights.
        left = ("runner.", "torch.") if hooks is pre_hooks(old) else ("runner.",)
        kept = {k: h for k, h in hooks.items() if not getattr(h, "__module__", "").startswith(left)}
        if own or kept != hooks or hooks is pre_hooks(old):  # ours mark a module as a replacement
            own.update(kept)
        else:
            setattr(new, name, hooks)


def _derived(old: nn.Module, build: Callable[[nn.Module], Any]) -> Callable[[str], bool]:
    """Tells whether `build` computes a tensor from the old weights, or initialises it afresh."""
    builds: list[dict[str, Tensor]] = []

    def is_derived(name: str) -> bool:
        for shift in range(len(builds), 2):
            shifted = copy_module(old)
            for tensor in named_tensors(shifted).values():
                if tensor.dtype != torch.bool:
                    tensor.data += shift
            with random_state_kept():
                builds.append(named_tensors(build(shifted)))
        return not same_values(builds[0][name], builds[1][name])

    return is_derived


def _keep_weights(
    old: dict[str, Tensor], new: nn.Module, is_derived: Callable[[str], bool]
) -> None:
    """Give `new` the very tensors of the old module wherever name and shape agree.

    An optimizer or a tied layer may already hold them. A tensor that the rewrite derived from the
    old ones, such as a transposed weight, stays as it was made.
    """
    kept = {id(tensor) for tensor in old.values()}
    for name, tensor in named_tensors(new).items():
        owner, _, leaf = name.rpartition(".")
        original = old.get(name)
        if id(tensor) in kept or original is None or original.shape != tensor.shape:
            continue
        same_kind = isinstance(original, nn.Parameter) == isinstance(tensor, nn.Parameter)
        if same_kind and (same_values(original, tensor) or not is_derived(name)):
            setattr(new.get_submodule(owner), leaf, original)
