"""Recording the ops of a forward pass, from which the cause of a difference can be named."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..tensors.walking import tensors_in

_SUMS = {"add", "sub", "rsub", "subtract"}
_SCALING = {"mul", "pow", "square", "exp", "softmax", "sigmoid"}
_CHECK_THEIR_RANGE = {"binary_cross_entropy", "bernoulli", "multinomial", "poisson", "assert_async"}
_CANCELLED = 300  # a sum this many times smaller than its terms


class Trace(TorchFunctionMode):
    def __init__(self, *, values: bool = False) -> None:
        """With `values`, it also looks at each op's numbers, which is slow."""
        super().__init__()
        self._values = values
        self.calls: Counter[str] = Counter()
        self.dtypes: set[torch.dtype] = set()
        self.may_assert = False
        """An op takes indices or probabilities, which a GPU checks with an assert."""
        self.cuts = 0
        """How often a tensor with a gradient gave one without."""
        self.normalised_rows: list[int] = []
        """The batch size of each BatchNorm that took its own statistics."""
        self.options: dict[str, list[dict[str, Any]]] = {}
        """The keyword arguments of each op's calls that are not tensors."""
        self.faults: dict[str, str] = {}
        """The first op that showed overflow, underflow or cancellation."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").strip("_")
        output = func(*args, **kwargs)
        self.calls[name] += 1
        self.may_assert = self.may_assert or _may_assert(name, tensors_in((args, kwargs)))
        if name == "batch_norm" and kwargs.get("training"):
            self.normalised_rows.append(len(args[0]))
        plain = {k: v for k, v in kwargs.items() if isinstance(v, int | float | str | None)}
        self.options.setdefault(name, []).append(plain)
        if isinstance(output, Tensor) and output.is_floating_point() and output.numel():
            given = [arg for arg in args if isinstance(arg, Tensor) and arg.is_floating_point()]
            self.dtypes.add(output.dtype)
            if (
                not output.requires_grad
                and not name.endswith("like")
                and not name.startswith("new")
            ):
                self.cuts += torch.is_grad_enabled() and any(arg.requires_grad for arg in given)
            if self._values and given:
                self._look(name, [arg.detach() for arg in given if arg.numel()], output.detach())
        return output

    def _look(self, name: str, given: list[Tensor], output: Tensor) -> None:
        if not given or not all(arg.isfinite().all() for arg in given):
            return
        nonzero = all((arg != 0).any() for arg in given)
        if output.isinf().any() and (name in _SCALING | _SUMS | {"sum"} or given[-1].all()):
            self.faults.setdefault("overflow", name)
        elif (
            name in _SCALING and nonzero and output.abs().median() < torch.finfo(output.dtype).tiny
        ):
            self.faults.setdefault("underflow", name)
        elif name in _SUMS and _CANCELLED * output.abs().median() < given[0].abs().median():
            self.faults["cancellation"] = name


def _may_assert(name: str, given: list[Tensor]) -> bool:
    return name in _CHECK_THEIR_RANGE or any(
        x.dtype in (torch.int32, torch.int64) and not x.is_cpu for x in given
    )
