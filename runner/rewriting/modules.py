"""Building a module's replacement so that pairing holds."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from runner.analysis.errors import InputError
from runner.analysis.numerics.state import copy_module, random_state_kept
from runner.analysis.tensors.values import same_values
from runner.rewriting.additions import carry_additions, holds


def build_replacement(
    old: nn.Module, build: Callable[[nn.Module], Any], name: str, model: nn.Module
) -> nn.Module | None:
    """`build(old)` with the old weights, device and mode, or None if `build` leaves `old` alone."""
    if torch.is_inference_mode_enabled() and not any(map(Tensor.is_inference, model.parameters())):
        with torch.inference_mode(False), torch.no_grad():  # the model may yet be trained
            return build_replacement(old, build, name, model)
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
        if like is not None and not like.is_meta and id(tensor) not in kept:
            dtype = like.dtype if tensor.is_floating_point() and like.is_floating_point() else None
            if (tensor.device, tensor.dtype) != (like.device, dtype or tensor.dtype):
                tensor.data = tensor.data.to(like.device, dtype)
    is_derived = _derived(pristine, build)
    _keep_weights(before, new, is_derived)
    if not holds(new, old):
        carry_additions(
            old, new, lambda name: is_derived(name) and not _is_copied(name, pristine, new)
        )
    if (weights := list(old.parameters())) and not any(w.requires_grad for w in weights):
        new.requires_grad_(False)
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


def _is_copied(name: str, old: nn.Module, new: nn.Module) -> bool:
    """For a weight that the old module computes. Reading one may advance `spectral_norm`."""
    return same_values(getattr(copy_module(old), name), getattr(new, name))


def _derived(old: nn.Module, build: Callable[[nn.Module], Any]) -> Callable[[str], bool]:
    """Tells whether `build` computes a tensor from the old weights, or initialises it afresh."""
    builds: list[dict[str, Tensor]] = []

    def is_derived(name: str) -> bool:
        for shift in range(len(builds), 2):
            shifted = copy_module(old)
            for tensor in (*named_tensors(shifted).values(), *loose_tensors(shifted)):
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
