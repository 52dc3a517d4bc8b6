"""The private names of torch that seedtrial uses, and a check that this version has them.

Those that are patched are in `runner/patches.py`.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
import torch.utils._pytree
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from ..errors import InputError

_COMPILED_CHILD = "_orig_mod"
_WRAPPED_CHILDREN = (_COMPILED_CHILD, "_checkpoint_wrapped_module")
_NAMES = (
    "_C.DisableTorchFunction", "_C._EnableTorchFunction", "_C._current_graph_task_id",
    "_C._is_fwd_grad_enabled",
    "_C._functorch.is_functorch_wrapped_tensor", "_C._get_tracing_state", "_C._set_tracing_state",
    "_jit_internal.boolean_dispatched", "nn.Module._call_impl", "nn.modules.loss._Loss",
    "_C._len_torch_function_stack", "_C._get_function_stack_at", "overrides._pop_mode",
    "overrides._push_mode",
    "_ops.OpOverload", "nn.utils.parametrize._inject_new_class",
    "nn.utils.parametrize._inject_property", "utils._pytree.SUPPORTED_NODES",
)  # fmt: skip
_MODULE_CALL = getattr(getattr(nn.Module, "_call_impl", None), "__code__", None)
_is_exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)  # from 2.7
HOOKS = (
    "_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called",
    "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_backward_pre_hooks",
)  # fmt: skip


@functools.cache
def check_version() -> None:
    """Raises `InputError` where this torch would make a swap miss, or an observer fail."""
    seen: list[nn.Module] = []

    class Probe(nn.Module):
        def forward(self) -> None:
            seen.extend(running_modules())

    probe = Probe()
    missing = [name for name in _NAMES if not _has(torch, name)]
    missing += [name for name in ("_modules", "_parameters", *HOOKS) if not _has(probe, name)]
    if not missing:
        nn.Module._call_impl(probe)
        missing = [] if probe in seen else ["a frame for each running module"]
    if missing:
        raise InputError(
            f"seedtrial cannot work with torch {torch.__version__}, which lacks {missing[0]}. "
            "Upgrade seedtrial, or install a torch that it was tested with."
        )


def require_torch(version: str, feature: str) -> None:
    if torch.__version__ < f"{version}.0a0":
        raise InputError(
            f"{feature} needs torch {version} or later, and {sys.executable} has "
            f"{torch.__version__}."
        )


def _has(owner: Any, path: str) -> bool:
    return functools.reduce(lambda o, n: getattr(o, n, None), path.split("."), owner) is not None


# Function modes


def modes_off() -> AbstractContextManager[Any]:
    """No mode sees what is computed here, and no tensor subclass overrides it."""
    return torch._C.DisableTorchFunction()


def modes_on() -> AbstractContextManager[Any]:
    """Undoes `modes_off`."""
    return torch._C._EnableTorchFunction()


def mode_stack() -> list[TorchFunctionMode]:
    """This thread's function modes. The last sees each op first."""
    count = torch._C._len_torch_function_stack()
    return list(map(torch._C._get_function_stack_at, range(count))) if count else []


def set_mode_stack(modes: list[TorchFunctionMode]) -> None:
    for _ in mode_stack():
        torch.overrides._pop_mode()
    for mode in modes:
        torch.overrides._push_mode(mode)


def push_below(mode: TorchFunctionMode) -> None:
    """Under the modes that the script may yet leave. `set_default_device` insists on the bottom."""
    modes = mode_stack()
    modes.insert(sum(hasattr(one, "old_device") for one in modes[:1]), mode)
    set_mode_stack(modes)


@contextmanager
def without_modes(kinds: type | tuple[type, ...] = TorchFunctionMode) -> Iterator[None]:
    """Unlike `modes_off`, tensor subclasses still work, and new modes may be entered."""
    modes = mode_stack()
    set_mode_stack([mode for mode in modes if not isinstance(mode, kinds)])
    try:
        with modes_on():
            yield
    finally:
        set_mode_stack(modes)


# Autograd and tracing


def in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def in_autograd_function() -> bool:
    """The forward of a `torch.autograd.Function` is running, other than that of checkpointing."""
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return False  # which is quicker to ask than the frames are
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        if code.co_name == "forward" and code is not CheckpointFunction.forward.__code__:
            if not (
                code.co_argcount and isinstance(frame.f_locals.get(code.co_varnames[0]), nn.Module)
            ):
                return True
        frame = frame.f_back
    return False


def is_making_a_graph() -> bool:
    """`torch.jit.trace` or `torch.export` is running the code."""
    return bool(torch._C._get_tracing_state()) or _is_exporting()


def untraced() -> AbstractContextManager[None]:
    """What is computed here stays out of a `torch.jit.trace`."""
    trace = torch._C._get_tracing_state()
    return _outside_of(trace) if trace else nullcontext()


@contextmanager
def _outside_of(trace: Any) -> Iterator[None]:
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(trace)  # type: ignore[attr-defined]


def version_of(tensor: Tensor) -> int:
    """It grows whenever the tensor is written to."""
    return tensor._version


def is_plain(tensor: Tensor) -> bool:
    """An ordinary dense tensor, whose values can be read at any time."""
    odd = (
        tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided
    )
    return type(tensor) in (Tensor, nn.Parameter) and not (odd or is_transformed(tensor))


def is_transformed(tensor: Tensor) -> bool:
    """It is an argument of `vmap` or `grad`, whose values cannot be read."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def with_the_real_signature(function: Callable[..., Any]) -> Callable[..., Any]:
    """The max pools only choose between two functions, which have the signature."""
    return torch._jit_internal.boolean_dispatched.get(function, {}).get("if_false", function)


# Modules


def running_modules() -> Iterator[nn.Module]:
    """Innermost first. Hooks that kept a stack would slow every module of the process."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code is _MODULE_CALL:
            yield frame.f_locals["self"]
        frame = frame.f_back


def children(module: nn.Module) -> MutableMapping[str, nn.Module | None]:
    """Under every name that each has. It can be written to, and is empty before `__init__`."""
    return vars(module).get("_modules", {})  # type: ignore[no-any-return]


def own_weights(module: nn.Module) -> list[Tensor]:
    """Its own parameters, read without the methods that we patch."""
    return [p for p in vars(module).get("_parameters", {}).values() if p is not None]


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """It can be written to."""
    return module._buffers


def own_tensors(module: nn.Module) -> dict[str, Any]:
    """Its own parameters and buffers, with those that are None."""
    return module._parameters | module._buffers


def all_weights(model: nn.Module) -> set[Tensor]:
    return {weight for module in model.modules() for weight in own_weights(module)}


def pre_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    return module._forward_pre_hooks


def has_script_hooks(model: nn.Module) -> bool:
    hooks = (h for m in model.modules() for h in (m._forward_hooks | m._forward_pre_hooks).values())
    return any(not getattr(hook, "__module__", "").startswith("runner.") for hook in hooks)


def copy_parametrizations(old: nn.Module, new: nn.Module) -> None:
    """The very same ones. Registering them anew would compute their weights again."""
    new.parametrizations = old.parametrizations
    parametrize._inject_new_class(new)
    for name in children(old.get_submodule("parametrizations")):
        parametrize._inject_property(new, name)


def is_replica(module: nn.Module) -> bool:
    """`DataParallel` makes one for each pass and device."""
    return bool(vars(module).get("_is_replica"))


def is_torch_loss(kind: type) -> bool:
    return issubclass(kind, nn.modules.loss._Loss)


def state_dict_notes(state: Any) -> dict[Any, Any] | None:
    """A state dict's notes on each module, which `torch.save` keeps."""
    return getattr(state, "_metadata", None)


def set_state_dict_notes(state: Any, notes: dict[Any, Any] | None) -> None:
    state._metadata = notes


def is_compiled(module: nn.Module) -> bool:
    """What `torch.compile` returns for a module."""
    return _COMPILED_CHILD in children(module)


def name_as_written(name: str) -> str:
    """A module's name without the parts that compiling and checkpointing put into it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED_CHILDREN)


def unwrap_compiled(model: nn.Module) -> nn.Module:
    """Put each compiled module inside `model` back as it was written."""
    for module in list(model.modules()):
        for name, child in list(children(module).items()):
            if child is not None and is_compiled(child):
                children(module)[name] = children(child)[_COMPILED_CHILD]
    return model


def allow_compiling(model: nn.Module) -> None:
    """Its parts whose own `torch.compile` was turned off would be left out of the model's."""
    for module in filter(is_compiled, model.modules()):
        vars(module)["forward"] = functools.partial(nn.Module._call_impl, module._orig_mod)  # type: ignore[arg-type]


# Graphs and compiling


def pytree_nodes() -> Mapping[type, Any]:
    """The types that torch's pytree opens, each with its functions to flatten and unflatten."""
    return torch.utils._pytree.SUPPORTED_NODES


def schema_of(target: object) -> Any:
    """Of the ATen op that a node of a graph calls. None for anything else."""
    return target._schema if isinstance(target, torch._ops.OpOverload) else None


def all_schemas() -> list[Any]:
    return torch._C._jit_get_all_schemas()


def as_python(size_expression: Any) -> str:
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(size_expression))


def compile_in_place(module: nn.Module, compiled: Callable[[Any], Any]) -> None:
    """As `Module.compile` does, so that the module is still called as it was."""

    def call(*args: Any, **kwargs: Any) -> Any:  # the compiler skips a frame of torch's own
        return module._call_impl(*args, **kwargs)

    module._compiled_call_impl = compiled(call)


def compile_in_one_thread() -> None:
    """The compiler's helpers would be taken for processes of the run."""
    from torch._inductor import config

    config.compile_threads = 1


def configure_compiler(*, most_forms: int) -> None:
    require_torch("2.7", "variant=torch_compile")
    from torch._inductor import config

    compile_in_one_thread()
    config.fallback_random = True  # so that both arms drop out the same units
    torch._dynamo.config.recompile_limit = most_forms
    torch._dynamo.config.fail_on_recompile_limit_hit = True  # or it goes on uncompiled


def compiler_errors() -> tuple[type[Exception], ...]:
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


def has_compiled_a_graph() -> bool:
    return bool(torch._dynamo.utils.counters["stats"]["unique_graphs"])


# Ranks


def leave_process_group() -> None:
    """Unlike destroying the group, it waits for no other rank."""
    torch.distributed.distributed_c10d._update_default_pg(None)


def dispatching(handle: Callable[[Any, Any, Any], Any]) -> AbstractContextManager[Any]:
    """Meanwhile `handle` is given each ATen op with its arguments, and must compute it."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return handle(op, args, kwargs or {})

    return Mode()  # type: ignore[no-untyped-call]


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    """The same op, in terms of simpler ones."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)
