"""Making a module's replacement from whatever a rewrite names: a factory, a class or a function."""

import contextlib
import inspect
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.nn.parameter import is_lazy

from runner.analysis.tensors.torch_internals import own_tensors
from runner.rewriting.additions import own_tensor_names
from runner.rewriting.interception import intercept
from runner.rewriting.spellings import Function

_NAMES_FOR_A_TENSOR = ("x", "input", "inputs", "tensor", "t", "z", "logits", "hidden_states")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_made_with: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()
_as_made: WeakKeyDictionary[nn.Module, dict[str, object]] = WeakKeyDictionary()
"""Each of those modules' `_settings`, when its constructor returned."""


class FunctionModule(nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def record_arguments(kind: type[nn.Module]) -> None:
    """From now on, remember what each module of this class is constructed with."""

    def construct(original: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        original(*args, **kwargs)
        if type(args[0]).__init__ is kind.__init__:
            names = list(_parameters(kind))
            _made_with[args[0]] = dict(zip(names, args[1:], strict=False)) | kwargs
            _as_made[args[0]] = _settings(args[0])
            own_tensor_names.setdefault(type(args[0]), set()).update(own_tensors(args[0]))

    if isinstance(kind.__init__, FunctionType) and kind.__init__ is not nn.Module.__init__:
        intercept(kind.__init__, construct, "arguments")


def factory_for(replacement: Function, old: nn.Module) -> Function:
    """A function from `old`, or from a copy of it, to the new module."""
    parameters = _parameters(replacement)
    first = next(iter(parameters.values()), None)
    is_class = isinstance(replacement, type) and issubclass(replacement, nn.Module)
    torchs = str(getattr(replacement, "__module__", "")).partition(".")[0] == "torch"

    def construct(_: nn.Module) -> Any:
        if not is_class:
            return FunctionModule(replacement)
        new, made = replacement(**_arguments_for(parameters, old)), _as_made.get(old, {})
        for name, now in _settings(old).items():  # the script may have edited it since
            if made.get(name, now) != now and hasattr(new, name):
                setattr(new, name, getattr(old, name))
        return new

    def try_as_factory(module: nn.Module) -> Any:
        try:
            return replacement(module)
        except Exception as error:
            if is_class or (first and first.name in _NAMES_FOR_A_TENSOR):
                with contextlib.suppress(Exception):
                    return construct(module)
            raise error from None

    if torchs and (is_class or not first or first.name in _NAMES_FOR_A_TENSOR):
        return replacement if replacement is nn.Sequential else construct
    if is_class and first:
        has_default = first.default is not first.empty and first.default is not None
        if has_default or first.name in _parameters(type(old)):
            return construct
    return try_as_factory


def _settings(module: nn.Module) -> dict[str, object]:
    """Its plain attributes, and the shape of each weight. One that is None has no shape."""
    plain = (int, float, str, tuple, type(None))
    found: dict[str, object] = {
        name: repr(value) for name, value in vars(module).items() if isinstance(value, plain)
    }
    del found["training"]
    for name, tensor in own_tensors(module).items():
        if not is_lazy(tensor):
            found[name] = None if tensor is None else tensor.shape
    return found


def _arguments_for(parameters: dict[str, inspect.Parameter], old: nn.Module) -> dict[str, Any]:
    """The old module's arguments: by name where the names agree, and in order for the rest."""
    given = _made_with.get(old) or _read_from_attributes(old)
    arguments = {name: value for name, value in given.items() if name in parameters}
    others = (value for name, value in given.items() if name not in (*parameters, "inplace"))
    required = (n for n, p in parameters.items() if p.default is p.empty and n not in arguments)
    return arguments | dict(zip(list(required), others, strict=False))


def _read_from_attributes(old: nn.Module) -> dict[str, Any]:
    found = {}
    for name, parameter in _parameters(type(old)).items():
        if hasattr(old, name):
            value = getattr(old, name)
            if isinstance(parameter.default, bool) and not isinstance(value, bool):
                value = value is not None  # bias=True leaves a tensor
            if isinstance(value, tuple) and len(set(value)) == 1 and name != "normalized_shape":
                value = value[0]
            if type(value) is not type(parameter.default) or value != parameter.default:
                found[name] = value
    return found


def _parameters(function: Function) -> dict[str, inspect.Parameter]:
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}
    return {name: p for name, p in parameters.items() if p.kind not in _VARIADIC}
