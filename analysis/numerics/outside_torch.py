"""A candidate that computes outside torch, such as an ONNX Runtime session or a NumPy function."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..tensors.values import dtype_name
from ..tensors.walking import map_tensors, tensors_in, with_tensors
from .call import Call
from .observe import GRADIENT, Copies, Side, named, observe
from .pair import Pair
from .trace import Trace

_LEAVING_TORCH = {"numpy", "array", "tolist", "dlpack"}


def as_function(candidate: Any) -> Any:
    """An ONNX Runtime session is given the tensors in the order of its inputs."""
    if callable(candidate) or not (hasattr(candidate, "run") and hasattr(candidate, "get_inputs")):
        return candidate

    def run(*args: Any) -> Any:
        arrays = [x.numpy(force=True) for x in tensors_in(args)]
        names = [one.name for one in candidate.get_inputs()]
        if len(names) != len(arrays):
            raise ValueError(f"the session takes {names}, but there are {len(arrays)} tensors")
        return candidate.run(None, dict(zip(names, arrays, strict=True)))

    return run


@dataclass(frozen=True)
class _Adapter:
    function: Side
    takes_arrays: bool
    form: Any
    """The reference's output, whose structure and dtypes the function's is given."""
    widens: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        floats = [x.dtype for x in tensors_in((args, kwargs)) if x.is_floating_point()]
        if self.takes_arrays:
            args, kwargs = map_tensors(lambda x: x.numpy(force=True), (args, kwargs))
        with np.errstate(all="ignore"):
            returned = self.function(*args, **kwargs)
        parts = [part for _, part in named(returned) if torch.is_tensor(part)]
        if len(parts) != len(tensors_in(self.form)):
            return returned
        if torch.get_default_dtype() == torch.float64:
            for part in parts:
                if part.is_floating_point() and part.dtype != torch.float64:
                    raise TypeError(f"it gives {dtype_name(part.dtype)}")
        elif self.widens and floats:
            parts = [part.to(floats[0]) if part.dtype == torch.float64 else part for part in parts]
        return with_tensors(self.form, parts)


def adapted(pair: Pair, call: Call, output: Any) -> Pair | None:
    """The pair with a candidate that takes and gives tensors, if it is opaque.

    `output` is one of the reference's. A candidate that merely detaches is not opaque, but wrong.
    """
    seen = observe(pair.copies[1], call)
    if not seen.error and any(
        n.startswith(GRADIENT) for n in seen.values.keys() - seen.no_gradient
    ):
        return None
    plain, trace = replace(call, gradients="none"), Trace()
    on_tensors = observe(pair.copies[1], plain, trace=trace)
    if not on_tensors.error and not _LEAVING_TORCH & trace.calls.keys():
        return None
    widens = all(x.dtype != torch.float64 for x in tensors_in(output))
    for takes_arrays in (True, False):
        adapter = _Adapter(pair.candidate, takes_arrays, output, widens)
        if not observe(Copies(adapter), plain).error:
            return Pair(pair.reference, adapter)
    return None
