"""Calling one side once, and recording all that the call gives or changes."""

import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .state import buffers_kept, copy_module, seed_everything
from .trace import Trace

Side = Callable[..., Any]
OUTPUT, GRADIENT, BUFFER, CHANGED = "output", "gradient of ", "buffer ", " after the call"


@dataclass(frozen=True)
class Call:
    """Arguments for both sides. `inputs` are the distinct tensors among them, in order."""

    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    inputs: tuple[Tensor, ...]
    names: tuple[str, ...]
    data: tuple[bool, ...]
    """Whether each input may be varied. A model's weights and buffers may not."""
    differentiable: tuple[bool, ...]
    mode: str | None = None
    seed: int = 0
    warmed: bool = False
    """A training call comes first, so that running statistics are no longer 0 and 1."""

    @classmethod
    def of(
        cls, args: tuple[Any, ...], kwargs: dict[str, Any], state: Mapping[int, str] | None = None
    ) -> "Call":
        """Given the `state` of a real model (names by id), its gradients are taken as they are."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        tensors = list({id(tensor): tensor for tensor in tensors}.values())
        places = {id(tensor): _Input(number) for number, tensor in enumerate(tensors)}
        known = state or {}
        return cls(
            tree_map_only(Tensor, lambda tensor: places[id(tensor)], (args, kwargs)),
            tuple(tensor.detach().clone() for tensor in tensors),
            tuple(known.get(id(tensor), f"input {n}") for n, tensor in enumerate(tensors)),
            tuple(id(tensor) not in known for tensor in tensors),
            tuple(
                _is_real(t) and not is_mask(t) and (state is None or t.requires_grad)
                for t in tensors
            ),
        )

    @property
    def dtype(self) -> torch.dtype | None:
        """The coarsest floating-point type among the inputs."""
        found = [tensor.dtype.to_real() for tensor in self.inputs if _is_real(tensor)]
        return max(found, key=lambda dtype: torch.finfo(dtype).eps, default=None)

    def with_inputs(self, changed: Mapping[int, Tensor]) -> "Call":
        return replace(self, inputs=tuple(changed.get(n, old) for n, old in enumerate(self.inputs)))


@dataclass(frozen=True)
class _Input:
    number: int


@dataclass
class Observation:
    values: dict[str, Tensor] = field(default_factory=dict)
    """Outputs, gradients, buffers and inputs after the call, by the quantity's name."""
    others: dict[str, str] = field(default_factory=dict)
    """Outputs that are not numbers."""
    no_gradient: set[str] = field(default_factory=set)
    """Gradients that autograd did not give; `values` has zeros for them."""
    changed: set[str] = field(default_factory=set)
    """The buffers and inputs that the call wrote to."""
    error: str | None = None
    backward_error: str | None = None
    random: bool = False
    trace: Trace | None = None


def is_mask(tensor: Tensor) -> bool:
    """Booleans, or floats that are all 0 or 1, or all 0 or hugely negative."""
    if not tensor.is_floating_point() or tensor.is_sparse:
        return tensor.dtype == torch.bool
    others = tensor.detach()[tensor != 0]
    return 0 < others.numel() < tensor.numel() and bool(
        (others == 1).all() or (others <= -1e4).all()
    )


def observe(
    side: Side,
    call: Call,
    dtype: torch.dtype | None = None,
    *,
    trace: Trace | None = None,
    cotangent: torch.dtype = torch.float32,
) -> Observation:
    """Run a copy of `side` on copies of the inputs, in `dtype` if one is given."""
    seen = Observation(trace=trace)
    leaves = [cast(tensor, dtype).detach() for tensor in call.inputs]
    for leaf, differentiable in zip(leaves, call.differentiable, strict=True):
        leaf.requires_grad_(differentiable)
    inputs = [leaf.clone() for leaf in leaves]  # not leaves, so a side may write to them
    args, kwargs = tree_map_only(_Input, lambda place: inputs[place.number], call.arguments)
    side, module = _prepared(side, call.mode, dtype)
    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    seed_everything(call.seed)
    drawn = _draws()
    with buffers_kept(), _default_dtype(dtype):
        try:
            if call.warmed:
                _warm(
                    side, module, *copy_module(tree_map_only(Tensor, Tensor.detach, (args, kwargs)))
                )
            with trace or nullcontext():
                outputs = dict(_named(side(*args, **kwargs), OUTPUT))
        except Exception as error:
            seen.error = describe(error)
            return seen
        seen.random = _draws() != drawn
        tensors = {name: value for name, value in outputs.items() if isinstance(value, Tensor)}
        seen.others = {name: repr(value) for name, value in outputs.items() if name not in tensors}
        seen.values = {name: _plain(tensor) for name, tensor in tensors.items()}
        sources = dict(zip(call.names, leaves, strict=True)) | dict(module.named_parameters())
        _differentiate(
            tensors, {n: t for n, t in sources.items() if t.requires_grad}, seen, cotangent
        )
        after = [
            (BUFFER + name, before.get(name), buffer) for name, buffer in module.named_buffers()
        ]
        for name, old, new in zip(call.names, leaves, inputs, strict=True):
            after.append((name if name.startswith(BUFFER) else name + CHANGED, old, new))
        for name, was, now in after:
            seen.values[name] = _plain(now)
            if was is None or not equal(_plain(was), seen.values[name]):
                seen.changed.add(name)
    return seen


def module_of(side: Side) -> nn.Module | None:
    owner = getattr(side, "__self__", side)
    return owner if isinstance(owner, nn.Module) else None


def equal(one: Tensor, other: Tensor) -> bool:
    """Equal in every value, with NaN equal to NaN."""
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


def cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is None or not _is_real(tensor):
        return tensor
    return tensor.to(torch.promote_types(dtype, torch.complex64) if tensor.is_complex() else dtype)


def describe(error: BaseException) -> str:
    return (
        f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:200].rstrip('.')}"
    )


def _prepared(side: Side, mode: str | None, dtype: torch.dtype | None) -> tuple[Side, nn.Module]:
    if (original := module_of(side)) is None:
        return side, nn.Module()
    module = copy_module(original)
    if mode:
        module.train(mode == "train")
    if dtype:
        module.to(dtype)
        for part in module.modules():
            loose = {k: cast(v, dtype) for k, v in vars(part).items() if isinstance(v, Tensor)}
            vars(part).update(loose)
    return module if side is original else getattr(module, side.__name__), module


@torch.no_grad()
def _warm(side: Side, module: nn.Module, args: Any, kwargs: Any) -> None:
    module.train()
    side(*args, **kwargs)
    module.eval()


def _differentiate(
    outputs: Mapping[str, Tensor],
    sources: Mapping[str, Tensor],
    seen: Observation,
    dtype: torch.dtype,
) -> None:
    """A random cotangent: that of `sum()` has no gradient through a softmax or a normalisation."""
    wanted = {name: output for name, output in outputs.items() if output.requires_grad}
    gradients: Any = [None] * len(sources)
    if wanted and sources:
        cotangents = [cotangent_for(name, output, dtype) for name, output in wanted.items()]
        try:
            gradients = torch.autograd.grad(
                list(wanted.values()), list(sources.values()), cotangents, allow_unused=True
            )
        except Exception as error:
            seen.backward_error = describe(error)
            return
    for (name, source), gradient in zip(sources.items(), gradients, strict=True):
        seen.values[GRADIENT + name] = _plain(
            torch.zeros_like(source) if gradient is None else gradient
        )
        if gradient is None:
            seen.no_gradient.add(GRADIENT + name)


def cotangent_for(name: str, output: Tensor, dtype: torch.dtype) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    drawn = torch.randn(output.shape, generator=generator, dtype=torch.float32, device="cpu")
    return drawn.to(dtype).to(output.device, output.dtype)


def _named(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {item.name: getattr(value, item.name) for item in dataclasses.fields(value)}
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named(item, f"{name}[{key!r}]")
    elif isinstance(value, Number | np.ndarray | np.generic):
        yield name, torch.as_tensor(value)
    elif isinstance(value, Tensor | str | None):
        yield name, value
    elif hasattr(value, "__dict__"):
        yield from _named({k: v for k, v in vars(value).items() if not k.startswith("_")}, name)
    else:
        yield name, type(value)


def _plain(tensor: Tensor) -> Tensor:
    tensor = (tensor.to_dense() if tensor.is_sparse else tensor).detach().to("cpu", copy=True)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _is_real(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _draws() -> list[bytes]:
    states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [state.numpy().tobytes() for state in (torch.get_rng_state(), *states)]


@contextmanager
def _default_dtype(dtype: torch.dtype | None) -> Iterator[None]:
    """So that the constants that a side makes are float64 too."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype if dtype == torch.float64 else before)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
