"""Calling a copy of one side once, and recording all that the call gives or changes."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import one_line
from ..tensors import walking
from ..tensors.torch_internals import children, own_buffers, own_weights, version_of
from ..tensors.values import dense, same_values
from .call import Call, in_dtype, is_continuous, is_mask
from .state import buffers_kept, copy_module, copy_values, seed_generators_in_use
from .trace import Trace

Side = Callable[..., Any]
_COSTLY_MODULES, _COSTLY_WEIGHTS = 40, 1 << 20
OUTPUT, GRADIENT, BUFFER, CHANGED = "output", "gradient of ", "buffer ", " after the call"
_SOME_WEIGHTS, _SMALL_WEIGHT = 16, 1 << 17
_WORTH_NOT_COPYING = 1 << 20


def module_of(side: Side) -> nn.Module | None:
    owner = getattr(side, "__self__", side)
    return owner if isinstance(owner, nn.Module) else None


class Copies:
    """Copies of a side to run, so that the user's own module stays as it is.

    The copy of a large module is used again, once what a call changed has been put back.
    """

    def __init__(
        self, side: Side, *, is_a_copy: bool = False, on_cpu: "Copies | None" = None
    ) -> None:
        """One that `is_a_copy` already is used as it is, and only once."""
        self._side, self._module, self._is_a_copy = side, module_of(side), is_a_copy
        self.on_cpu = on_cpu
        self._kept: dict[torch.dtype | None, nn.Module] = {}
        self._costly = self._module is not None and (
            len(list(self._module.modules())) > _COSTLY_MODULES
            or sum(weight.numel() for weight in self._module.parameters()) > _COSTLY_WEIGHTS
        )

    @contextmanager
    def borrowed(
        self, mode: str | None, dtype: torch.dtype | None
    ) -> Iterator[tuple[Side, nn.Module]]:
        """What to call, and the module that holds its weights."""
        if self._module is None:
            yield self._side, nn.Module()
            return
        if (module := self._kept.pop(dtype, None)) is None:
            module = in_dtype(self._module if self._is_a_copy else copy_module(self._module), dtype)
        parts = list(module.modules()) if self._costly else []
        attributes, versions = [_attributes(part) for part in parts], _versions(parts)
        if mode:
            module.train(mode == "train")
        is_whole = self._side is self._module
        yield module if is_whole else getattr(module, self._side.__name__), module
        if self._costly and _versions(parts) == versions:
            for part, before in zip(parts, attributes, strict=True):
                vars(part).clear()
                vars(part).update(before)
            self._kept[dtype] = module


def _attributes(module: nn.Module) -> dict[str, Any]:
    found = {k: v.copy() if type(v) in (list, dict) else v for k, v in vars(module).items()}
    found["_buffers"] = {k: v if v is None else v.clone() for k, v in own_buffers(module).items()}
    return found


def _versions(modules: list[nn.Module]) -> list[int]:
    return [version_of(weight) for module in modules for weight in own_weights(module)]


@dataclass
class Observation:
    """All that one call of one side gave or changed."""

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
    writes_to_gradient: bool = False
    returns_an_input: bool = False
    """An output shares its memory with one."""
    trace: Trace | None = None


def observe(
    copies: Copies,
    call: Call,
    dtype: torch.dtype | None = None,
    *,
    trace: Trace | None = None,
    cotangent: torch.dtype = torch.float32,
) -> Observation:
    """Run a copy of a side on copies of the inputs, in `dtype` if one is given."""
    error = observe(copies.on_cpu, call.on_cpu(), dtype).error if copies.on_cpu else None
    if error and "not implemented for" not in error:  # a dtype that only the CPU lacks
        return Observation(error=error, trace=trace)
    seen = _observe(copies, call, dtype, trace, cotangent)
    if "cudnn RNN backward" in (seen.backward_error or ""):  # it has none in eval mode
        torch.backends.cudnn.enabled = False
        try:
            return _observe(copies, call, dtype, trace, cotangent)
        finally:
            torch.backends.cudnn.enabled = True
    return seen


def _observe(
    copies: Copies,
    call: Call,
    dtype: torch.dtype | None,
    trace: Trace | None,
    cotangent: torch.dtype,
) -> Observation:
    seen = Observation(trace=trace)
    leaves = call.leaves(dtype)
    if call.scenario == "trained":
        _move_zeros(leaf for leaf, data in zip(leaves, call.data, strict=True) if not data)
    inputs = call.laid_out(leaves)
    args, kwargs = call.filled(inputs, dtype)
    with copies.borrowed(call.mode, dtype) as (side, module), buffers_kept(), _default_dtype(dtype):
        if type(module) is nn.Module:  # a function's weights are those of the modules it is given
            given = (leaf for leaf in walking.leaves((args, kwargs)) if isinstance(leaf, nn.Module))
            children(module).update({"self" + "'" * n: part for n, part in enumerate(given)})
        before = {name: buffer.clone() for name, buffer in module.named_buffers()}
        if call.scenario == "trained":
            _move_zeros(module.parameters())
        seed_generators_in_use(call.seed)
        drawn = _draws()
        try:
            if call.warmed:
                _warm(side, module, *copy_values((args, kwargs)))
            with as_called(call, autocast=dtype is None), trace or nullcontext():
                if call.scenario == "repeated":
                    _other_call(side, call, leaves, inputs, (args, kwargs), 0.5)
                if call.scenario == "updated":
                    with _then_updated(module, call, inputs):
                        _other_call(side, call, leaves, inputs, (args, kwargs), 0.5)
                returned = side(*args, **kwargs)
                if call.scenario == "repeated":
                    _other_call(side, call, leaves, inputs, (args, kwargs), 0.75)
            outputs = dict(named(returned))
        except Exception as error:
            seen.error = one_line(error)
            return seen
        seen.random = _draws() != drawn
        tensors = {name: value for name, value in outputs.items() if isinstance(value, Tensor)}
        seen.others = {name: repr(value) for name, value in outputs.items() if name not in tensors}
        seen.values = {name: _plain(tensor) for name, tensor in tensors.items()}
        seen.returns_an_input = not _memory(tensors.values()).isdisjoint(_memory(inputs))
        if call.gradients != "none":
            _differentiate(tensors, _sources(call, leaves, module), seen, call, cotangent)
        after = [
            (BUFFER + name, before.get(name), buffer) for name, buffer in module.named_buffers()
        ]
        for name, old, new in zip(call.names, leaves, inputs, strict=True):
            after.append((name if name.startswith(BUFFER) else name + CHANGED, old, new))
        for name, was, now in after:
            if was is not None and same_values(kept := _plain(was), _plain(now)):
                seen.values[name] = kept
            else:
                seen.values[name] = _plain(now).clone()
                seen.changed.add(name)
    return seen


@contextmanager
def as_called(call: Call, *, autocast: bool = True) -> Iterator[None]:
    casting: AbstractContextManager[Any] = nullcontext()
    if autocast and call.autocast:
        casting = torch.autocast(
            call.inputs[0].device.type if call.inputs else "cpu", call.autocast
        )
    with casting, torch.set_grad_enabled(call.gradients != "none"):
        yield


@torch.no_grad()
def _warm(side: Side, module: nn.Module, args: Any, kwargs: Any) -> None:
    module.train()
    side(*args, **kwargs)
    module.eval()


def _other_call(
    side: Side, call: Call, values: list[Tensor], inputs: list[Tensor], filled: Any, factor: float
) -> None:
    """On the same weights and buffers, with the data scaled."""
    data = {
        id(given): value * factor if is_continuous(value) and not is_mask(value) else value.clone()
        for given, value, is_data in zip(inputs, values, call.data, strict=True)
        if is_data
    }
    args, kwargs = walking.map_tensors(lambda x: data.get(id(x), x), filled)
    side(*args, **kwargs)


@contextmanager
def _then_updated(module: nn.Module, call: Call, inputs: list[Tensor]) -> Iterator[None]:
    """As a loop would: it turns to train mode, writes to the weights, and turns back."""
    weights: list[Tensor] = [weight for weight in module.parameters() if weight.requires_grad]
    for weight in weights:
        weight.data = weight.data.clone()  # its memory may be the user's own
    weights += [x for n, x in enumerate(inputs) if call.differentiable[n] and not call.data[n]]
    modes = {part: part.training for part in module.modules()}
    yield
    module.train()
    with torch.no_grad():
        for weight in weights:
            weight.mul_(1.25)
    for part, training in modes.items():  # parents come first
        part.train(training)


def _move_zeros(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        if weight.requires_grad and not weight.any():
            generator = torch.Generator().manual_seed(weight.numel())
            noise = torch.randn(weight.shape, generator=generator, dtype=torch.float32)
            weight.data = (0.1 * noise).to(weight)  # its memory may be the user's own
            torch.autograd.graph.increment_version(weight)


def _sources(call: Call, leaves: list[Tensor], module: nn.Module) -> dict[str, Tensor]:
    inputs = dict(zip(call.names, leaves, strict=True))
    weights = {name: inputs.pop(name) for n, name in enumerate(call.names) if not call.data[n]}
    weights |= dict(module.named_parameters())
    if call.gradients == "some":
        small = [name for name, weight in weights.items() if weight.numel() <= _SMALL_WEIGHT]
        weights = {name: weights[name] for name in small[:: len(small) // _SOME_WEIGHTS | 1]}
    return {name: tensor for name, tensor in (inputs | weights).items() if tensor.requires_grad}


def _differentiate(
    outputs: Mapping[str, Tensor],
    sources: Mapping[str, Tensor],
    seen: Observation,
    call: Call,
    dtype: torch.dtype,
) -> None:
    wanted = {name: output for name, output in outputs.items() if output.requires_grad}
    gradients: Any = [None] * len(sources)
    if wanted and sources:
        cotangents = [cotangent_for(name, output, call, dtype) for name, output in wanted.items()]
        roots, leaves = list(wanted.values()), list(sources.values())
        versions = list(map(version_of, cotangents))
        try:
            twice = call.scenario == "twice"
            gradients = torch.autograd.grad(
                roots, leaves, cotangents, allow_unused=True, create_graph=twice
            )
            seen.writes_to_gradient = versions != list(map(version_of, cotangents))
            if twice:  # as a gradient penalty does
                squares = [(g * g.conj()).real.sum() for g in gradients if g is not None]
                penalties = [square for square in squares if square.requires_grad]
                cotangents += map(torch.ones_like, penalties)
                gradients = torch.autograd.grad(
                    roots + penalties, leaves, cotangents, allow_unused=True
                )
        except Exception as error:
            seen.backward_error = one_line(error)
            return
    for (name, source), gradient in zip(sources.items(), gradients, strict=True):
        seen.values[GRADIENT + name] = _plain(
            torch.zeros_like(source) if gradient is None else gradient
        )
        if gradient is None:
            seen.no_gradient.add(GRADIENT + name)


def cotangent_for(name: str, output: Tensor, call: Call, dtype: torch.dtype) -> Tensor:
    """The real one, or a random one: that of `sum()` gives no gradient through a normalisation."""
    real = call.cotangents.get(name)
    if real is not None and real.shape == output.shape:
        return real.to(output.device, output.dtype, copy=True)
    if real is None and call.cotangents:
        return torch.zeros_like(output)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    drawn = torch.randn(output.shape, generator=generator, dtype=torch.float32, device="cpu")
    drawn = drawn.to(dtype).to(output.device, output.dtype)
    if call.output_gradient == "contiguous" or not drawn.ndim:
        return drawn
    if call.output_gradient == "strided":
        return torch.stack([-drawn, drawn], -1)[..., 1]
    if call.output_gradient == "expanded":
        return drawn[:1].expand_as(drawn)
    backwards = tuple(reversed(range(drawn.ndim)))
    return drawn.permute(backwards).contiguous().permute(backwards)


def named(returned: Any) -> Iterator[tuple[str, Any]]:
    """Each part of what a side returned, such as `output['logits']`."""

    def is_private(path: walking.Path, _: Any) -> bool:
        return bool(path) and path[-1].is_attribute and path[-1].key.startswith("_")

    for path, part in walking.leaves_with_paths(returned, objects=True, skip=is_private):
        if isinstance(part, Number | np.ndarray | np.generic):
            part = torch.as_tensor(part.copy() if isinstance(part, np.ndarray) else part)
        name = OUTPUT + "".join(f"[{step.key!r}]" for step in path)
        yield name, part if isinstance(part, Tensor | str | None) else type(part)


def _plain(tensor: Tensor) -> Tensor:
    return dense(tensor, copy=tensor.numel() < _WORTH_NOT_COPYING)


def _memory(tensors: Iterable[Tensor]) -> set[int]:
    plain = (x for x in tensors if type(x) is Tensor and x.layout == torch.strided)
    return {x.untyped_storage().data_ptr() for x in plain} - {0}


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
