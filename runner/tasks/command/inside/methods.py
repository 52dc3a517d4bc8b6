"""Reaching a model that is run through a method, as in `model.forward(x)` or `model.encode(x)`."""

import re
import sys
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

from torch import nn

from runner.cache.origins import is_local
from runner.rewriting.interception import Handler, intercept

# Lightning's hooks and their like, which hold the metrics and transforms too.
_NOT_THE_MODELS = re.compile(
    r"^(__|on_|configure_|log|train|fit|eval|test|valid)|step$|score|metric|accuracy|loss|init"
)
WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def intercept_methods(handler: Handler) -> Callable[..., None]:
    """A wrapper for `Module.__init__` that takes the methods of each class of the user's own."""
    seen: set[type] = set()

    def construct(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        for kind in set(type(module).__mro__) - seen:
            seen.add(kind)
            for name, method in list(vars(kind).items()):
                if isinstance(method, FunctionType) and not _NOT_THE_MODELS.search(name):
                    file = getattr(method, "__wrapped__", method).__code__.co_filename
                    if not file.startswith("<") and is_local(file):
                        intercept(method, handler, "method")

    return construct


def running_owner(module: nn.Module) -> nn.Module | None:
    """The outermost module that holds this one and has a method running."""
    owner = None
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_varnames[:1] == ("self",) and frame.f_code.co_name != "__init__":
            other = frame.f_locals.get("self")
            if isinstance(other, nn.Module) and not isinstance(other, WRAPPERS):
                if other is not module and module in set(other.modules()):
                    owner = other
        frame = frame.f_back
    return owner
