"""Reading the values of any kind of tensor, and leaving it as it is."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .torch_internals import is_transformed, modes_off
from .walking import tensors_in

_BYTES_A_COPY = 1 << 25


def stored_parts(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold its values in this process. An ordinary one holds its own.

    A DTensor has its local shard, and a tensor that is lazy, meta, freed or under vmap has none.
    """
    if is_lazy(tensor) or tensor.is_meta or is_transformed(tensor):
        return []
    if hasattr(tensor, "__tensor_flatten__"):
        inner = tensors_in([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
    elif type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        inner = tensors_in(vars(tensor))
    elif tensor.is_nested:
        inner = list(tensor.detach().unbind())
    elif tensor.is_quantized:
        inner = [tensor.dequantize()]
    elif tensor.is_mkldnn:
        inner = [tensor.detach().to_dense()]
    elif tensor.layout != torch.strided:
        entries = tensor.detach().to_sparse_coo().coalesce()
        inner = [entries.indices(), entries.values()]
    else:
        with suppress(RuntimeError):  # some devices show no storage
            if tensor.numel() and not tensor.untyped_storage().nbytes():
                return []
        return [tensor.detach()]
    return [part for one in inner for part in stored_parts(one)]


def same_values(one: Tensor, other: Tensor) -> bool:
    """Whether both have the same dtype and shape, and store equal values. NaN equals NaN.

    Tensors whose values cannot be read are the same only if they are one tensor.
    """
    if one is other:
        return True
    with modes_off():
        own, others = stored_parts(one), stored_parts(other)
        if not own or len(own) != len(others) or one.dtype != other.dtype:
            return False
        if not (one.is_nested or other.is_nested) and one.shape != other.shape:
            return False
        return all(map(_equal, own, others))


def _equal(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    other = other.to(one.device)
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


def dense(tensor: Tensor, *, copy: bool = False) -> Tensor:
    """Its values as an ordinary tensor: detached, on the CPU, and with a complex value as two."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.is_quantized or type(tensor).dequantize is not Tensor.dequantize:
        tensor = tensor.dequantize()
    elif tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    tensor = tensor.to("cpu", copy=copy)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_array(tensor: Tensor, *, is_ours: bool = False) -> NDArray[Any]:
    """A user's tensor is copied, since `numpy()` stops its storage from ever being resized."""
    tensor = dense(tensor)
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return tensor.to(torch.float32 if is_narrow else tensor.dtype, copy=not is_ours).numpy()


def weights_fingerprint(model: nn.Module | Iterable[Tensor]) -> str:
    """A fingerprint of the parameters' values, whatever their names, order and memory layout."""
    return weights_fingerprints([model])[0]


def weights_fingerprints(models: Iterable[nn.Module | Iterable[Tensor]]) -> list[str]:
    """That of each, with as few waits for the device as one takes."""
    with modes_off():
        each = (one.parameters() if isinstance(one, nn.Module) else one for one in models)
        parts = [[part for weight in weights for part in stored_parts(weight)] for weights in each]
        copies = on_the_host(map(_bytes_of, itertools.chain(*parts)))
        digests = (hashlib.sha256(copy.numpy().data).digest() for copy in copies)
        joined = [b"".join(sorted(itertools.islice(digests, len(own)))) for own in parts]
    return [hashlib.sha256(one).hexdigest()[:24] for one in joined]


def _bytes_of(part: Tensor) -> Tensor:
    own = torch.empty(part.numel(), dtype=part.dtype, device=part.device)
    own.view(part.shape).copy_(part)
    return own.view(torch.uint8) if len(own) else own.new_empty(0, dtype=torch.uint8)


def on_the_host(vectors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Each in turn, on the CPU. Neighbours travel together, as each copy waits for the device."""
    waiting: list[Tensor] = []
    size = 0
    for vector in vectors:
        size += vector.nbytes
        kinds = {(one.device, one.dtype) for one in (*waiting[:1], vector)}
        if vector.is_cpu or size > _BYTES_A_COPY or len(kinds) > 1:
            yield from _copied_together(waiting)
            waiting, size = [], vector.nbytes
        waiting.append(vector)
    yield from _copied_together(waiting)


def _copied_together(vectors: list[Tensor]) -> Sequence[Tensor]:
    if len(vectors) < 2:
        return [vector.cpu() for vector in vectors]
    return torch.cat(vectors).cpu().split(list(map(len, vectors)))  # type: ignore[no-any-return]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
