"""The arguments that the reference and the candidate are both called with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..tensors.walking import map_leaves, map_tensors, tensors_in
from .state import copy_module, copy_values

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class InputSlot:
    """Stands for one of a call's tensors among its arguments. A dataclass would be walked into."""

    def __init__(self, number: int) -> None:
        self.number = number


@dataclass(frozen=True)
class Strides:
    """A layout with gaps, which copying a tensor would lose."""

    shape: tuple[int, ...]
    steps: tuple[int, ...]
    offset: int = 0

    def of(self, tensor: Tensor) -> Tensor:
        if tensor.shape != self.shape:
            return tensor.clone()
        reach = sum((size - 1) * step for size, step in zip(self.shape, self.steps, strict=True))
        memory = tensor.new_zeros(self.offset + reach + 1)
        return memory.as_strided(self.shape, self.steps, self.offset).copy_(tensor)


@dataclass(frozen=True)
class Call:
    """`inputs` are the distinct tensors among the arguments, in order."""

    arguments: Arguments
    inputs: tuple[Tensor, ...]
    names: tuple[str, ...]
    data: tuple[bool, ...]
    """Whether each input may be varied. A model's weights and buffers may not."""
    differentiable: tuple[bool, ...]
    strides: Mapping[int, Strides] = field(default_factory=dict)
    mode: str | None = None
    autocast: torch.dtype | None = None
    gradients: Literal["all", "some", "none"] = "all"
    """With "some", those of large weights are left out, and of most where there are many."""
    output_gradient: Literal["contiguous", "transposed", "strided", "expanded"] = "contiguous"
    """The layout of the gradient that the backward pass is given."""
    cotangents: Mapping[str, Tensor] = field(default_factory=dict)
    """The real gradient of each output, where that is known."""
    seed: int = 0
    warmed: bool = False
    """A training call comes first, so that running statistics are no longer 0 and 1."""
    scenario: Literal["trained", "repeated", "updated", "twice"] | None = None
    """Weights of zero are moved; other calls come before and after; a call and then an update of
    the weights come before; it is differentiated twice."""

    @classmethod
    def of(
        cls, args: tuple[Any, ...], kwargs: dict[str, Any], state: Mapping[int, str] | None = None
    ) -> "Call":
        """Given the `state` of a real model (names by id), its gradients are taken as they are.

        Its activations are then copied, since it may go on to write to them.
        """
        tensors = list({id(tensor): tensor for tensor in tensors_in((args, kwargs))}.values())
        places = {id(tensor): InputSlot(number) for number, tensor in enumerate(tensors)}
        known, live = state or {}, state is not None
        arguments = map_tensors(lambda tensor: places[id(tensor)], (args, kwargs))
        return cls(
            map_leaves(_own_copy, arguments) if live else arguments,
            tuple(
                t.detach().clone()
                if t.is_inference() or (live and not isinstance(t, nn.Parameter))
                else t.detach()
                for t in tensors
            ),
            tuple(known.get(id(tensor), f"input {n}") for n, tensor in enumerate(tensors)),
            tuple(id(t) not in known and not is_packed(t) for t in tensors),
            tuple(
                is_continuous(t) and (not live or t.requires_grad) and not is_mask(t)
                for t in tensors
            ),
            {n: Strides(tuple(t.shape), t.stride()) for n, t in enumerate(tensors) if _has_gaps(t)},
        )

    @property
    def dtype(self) -> torch.dtype | None:
        """The coarsest floating-point type that it computes in."""
        found = [tensor.dtype.to_real() for tensor in self.inputs if is_continuous(tensor)]
        found += [self.autocast] if self.autocast else []
        return max(found, key=lambda dtype: torch.finfo(dtype).eps, default=None)

    @property
    def varied(self) -> dict[int, Tensor]:
        """The inputs that are data."""
        return {n: x for n, x in enumerate(self.inputs) if self.data[n] and x.numel()}

    @property
    def size(self) -> int:
        return sum(x.numel() for x in self.varied.values())

    def on_cpu(self) -> "Call":
        """Its forward pass, on copies there."""

        def moved(leaf: Any) -> Any:
            return copy_module(leaf).cpu() if isinstance(leaf, nn.Module) else leaf

        inputs = tuple(x.cpu() for x in self.inputs)
        arguments = map_leaves(moved, self.arguments)
        return replace(self, arguments=arguments, inputs=inputs, gradients="none")

    def with_inputs(self, changed: Mapping[int, Tensor]) -> "Call":
        return replace(self, inputs=tuple(changed.get(n, old) for n, old in enumerate(self.inputs)))

    def leaves(self, dtype: torch.dtype | None = None) -> list[Tensor]:
        """The inputs, as the start of a new autograd graph."""
        return [
            cast(x, dtype).detach().requires_grad_(wanted and self.gradients != "none")
            for x, wanted in zip(self.inputs, self.differentiable, strict=True)
        ]

    def laid_out(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        """Copies of the inputs, in the call's memory layout, that a side may write to."""
        return [
            self.strides[n].of(x) if n in self.strides else x.clone() for n, x in enumerate(leaves)
        ]

    def filled(self, inputs: Sequence[Tensor], dtype: torch.dtype | None = None) -> Arguments:
        """The arguments, with `inputs` in their slots and copies of any modules."""

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, nn.Module):  # such as the self of a swapped method
                module = in_dtype(copy_module(leaf, leaf.parameters()), dtype)
                other_mode = self.mode and module.training != (self.mode == "train")
                return module.train(self.mode == "train") if other_mode else module
            return inputs[leaf.number] if isinstance(leaf, InputSlot) else _own_copy(leaf, dtype)

        arguments: Arguments = map_leaves(fill, self.arguments)
        return arguments


def is_packed(tensor: Tensor) -> bool:
    """A subclass that stores its values in another form, as torchao's do. It supports few ops."""
    return hasattr(tensor, "__tensor_flatten__") and not tensor.is_nested


def is_continuous(tensor: Tensor) -> bool:
    """Whether it can be cast and differentiated."""
    return (tensor.is_floating_point() or tensor.is_complex()) and not is_packed(tensor)


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def is_mask(tensor: Tensor) -> bool:
    """Booleans, or floats that are all 0 or 1, or all 0 or hugely negative."""
    if not tensor.is_floating_point() or tensor.is_sparse or is_packed(tensor):
        return tensor.dtype == torch.bool
    corner = tensor.detach()[(slice(4),) * tensor.ndim]
    if ((corner != 0) & (corner != 1) & (corner > -1e4)).any():
        return False
    others = tensor.detach()[tensor != 0]
    return 0 < others.numel() < tensor.numel() and bool(
        (others == 1).all() or (others <= -1e4).all()
    )


def cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is None or not is_continuous(tensor):
        return tensor
    return tensor.to(torch.promote_types(dtype, torch.complex64) if tensor.is_complex() else dtype)


def in_dtype(module: nn.Module, dtype: torch.dtype | None) -> nn.Module:
    """Converts a module in place, with any tensors that it keeps as plain attributes."""
    if dtype:
        module.to(dtype)
        for part in module.modules():
            loose = {k: cast(v, dtype) for k, v in vars(part).items() if isinstance(v, Tensor)}
            vars(part).update(loose)
    return module


def _own_copy(argument: Any, dtype: torch.dtype | None = None) -> Any:
    """An object that a call may add to, such as a cache of keys and values, is not shared."""
    if isinstance(argument, InputSlot) or callable(argument) or not hasattr(argument, "__dict__"):
        return argument
    return copy_values(argument, lambda tensor: cast(tensor, dtype))


def _has_gaps(tensor: Tensor) -> bool:
    """Whether it is a slice of a larger tensor, such as every second column."""
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return False
    reach = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step < reach:
            return False  # it overlaps itself, and could not be written
        reach += (size - 1) * step
    return tensor.numel() < reach <= 16 * tensor.numel()
