"""Reaching a model that is run through a method, as in `model.forward(x)` or `model.encode(x)`."""

import ast
import functools
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import Any

from torch import nn

from runner.analysis.tensors.torch_internals import is_compiled, own_weights
from runner.cache.origins import is_local
from runner.rewriting.interception import Handler, as_written, intercept
from runner.rewriting.method_names import SCORES, SETS_UP

_DATA, _FROM_A_LAYER, _FROM_THE_OP, _BACK_IN_A_LAYER = range(4)


def intercept_methods(handler: Handler) -> Callable[..., None]:
    """A wrapper for `Module.__init__` that takes the methods of each class of the user's own."""
    seen: set[type] = set()

    def construct(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        for kind in set(type(module).__mro__) - seen:
            seen.add(kind)
            for method in _users_methods(kind):
                intercept(method, handler, "method")

    return construct


def is_the_models(
    method: FunctionType, model: nn.Module, ops: frozenset[str], *, has_tensors: bool
) -> bool:
    """One that also scores counts only if it puts one of the `ops` between two layers."""
    layers = frozenset(name for name, part in model.named_children() if _has_weights(part))
    reach = _reach(method, layers, ops)
    if SCORES.search(inspect.unwrap(method).__name__):
        return reach == _BACK_IN_A_LAYER
    return has_tensors or reach >= _FROM_A_LAYER


def computes_outputs(method: FunctionType) -> bool:
    """As `forward` or `encode` does, and not a score or a whole generation."""
    name = inspect.unwrap(method).__name__
    return not (SCORES.search(name) or re.search("generat|sampl|search", name))


def methods_left_out(model: nn.Module, ops: frozenset[str]) -> Iterator[str]:
    """Those of the model's own class that mention one of the `ops`, and run without rewrites."""
    for kind in type(model).__mro__:
        for method in map(as_written, _users_methods(kind)):
            if not ops.isdisjoint(inspect.unwrap(method).__code__.co_names):
                if not is_the_models(method, model, ops, has_tensors=True):
                    yield inspect.unwrap(method).__qualname__


def is_wrapper(module: nn.Module) -> bool:
    """One of torch's that only passes calls on to the model."""
    parallel = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    return isinstance(module, parallel) or is_compiled(module)


def running_owner(module: nn.Module) -> nn.Module | None:
    """The outermost module that holds this one and has a method running."""
    owner = None
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_argcount and frame.f_code.co_name != "__init__":
            other = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(other, nn.Module) and not is_wrapper(other):
                if other is not module and module in set(other.modules()):
                    owner = other
        frame = frame.f_back
    return owner


def _has_weights(module: nn.Module) -> bool:
    return any(map(own_weights, module.modules()))


def _users_methods(kind: type) -> Iterator[FunctionType]:
    for name, method in list(vars(kind).items()):
        if isinstance(method, FunctionType) and not SETS_UP.search(name):
            code = getattr(inspect.unwrap(method), "__code__", None)
            if code and not code.co_filename.startswith("<") and is_local(code.co_filename):
                yield method


@functools.lru_cache(256)
def _reach(method: FunctionType, layers: frozenset[str], ops: frozenset[str]) -> int:
    """How far a value gets in the method's source: from a layer, through an op, into a layer."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
    except (OSError, SyntaxError):
        return _DATA
    stages: dict[str, int] = {}
    names = set(layers)

    def names_a_layer(node: ast.AST) -> bool:
        return any(getattr(n, "attr", getattr(n, "id", None)) in names for n in ast.walk(node))

    def stage(node: ast.AST) -> int:
        found = max(map(stage, ast.iter_child_nodes(node)), default=_DATA)
        if isinstance(node, ast.Name):
            return stages.get(node.id, _DATA)
        if isinstance(node, ast.Call):
            name = getattr(node.func, "attr", getattr(node.func, "id", None))
            if name in names or (isinstance(node.func, ast.Subscript) and names_a_layer(node.func)):
                return _BACK_IN_A_LAYER if found >= _FROM_THE_OP else _FROM_A_LAYER
            if name in ops and found:
                return max(found, _FROM_THE_OP)
        return found

    for node in [*ast.walk(tree)] * 3:  # a loop feeds its own start
        if isinstance(node, ast.For) and names_a_layer(node.iter):
            names |= {n.id for n in ast.walk(node.target) if isinstance(n, ast.Name)}
        elif isinstance(node, ast.Assign | ast.AugAssign):
            for target in ast.walk(
                node.targets[0] if isinstance(node, ast.Assign) else node.target
            ):
                if isinstance(target, ast.Name) and isinstance(target.ctx, ast.Store):
                    stages[target.id] = max(stage(node.value), stages.get(target.id, _DATA))
    return stage(tree)
