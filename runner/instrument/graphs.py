"""Models that the script turns into graphs, with TorchScript, FX or `torch.export`.

No module is called inside a graph, so a swap must be in it from the start. A graph that has the
original op, and is the model under test, is refused.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import fx, nn

from runner.analysis.errors import InputError
from runner.analysis.tensors.torch_internals import children, is_making_a_graph
from runner.instrument.models import is_quantized
from runner.instrument.spec import RunSpec
from runner.patches import patch
from runner.rewriting.in_force import active
from runner.rewriting.modules import named_tensors
from runner.rewriting.places import Place
from runner.rewriting.replacements import is_replacement, without_counting
from runner.rewriting.resolved import Swap
from runner.rewriting.swaps import Swaps

_TRACED = "a graph was traced with the rewrites in force"


class _Unreached(NamedTuple):
    """A graph or a quantized layer that computes a swap's original op."""

    swap: Swap
    steps: int
    """The backward passes before its first call."""
    refusal: InputError


class Graphs:
    def __init__(
        self, swaps: Swaps, spec: RunSpec, adopt: Callable[[nn.Module], nn.Module]
    ) -> None:
        self._swaps, self._spec, self._folder, self._adopt = swaps, spec, spec.folder, adopt
        self._checked: WeakKeyDictionary[nn.Module, set[Swap]] = WeakKeyDictionary()
        self._unreached: list[_Unreached] = []
        self._sources: WeakKeyDictionary[nn.Module, nn.Module] = WeakKeyDictionary()
        """The model that each TorchScript module was compiled from. They share their weights."""

    def install(self) -> None:
        patch("torch.jit:script", self._script)
        patch("torch.jit:trace_module", partial(self._record, "mod", False))
        patch("torch.export:export", partial(self._record, "mod", True))
        patch("torch.onnx:export", partial(self._record, "model", False))
        patch("torch.fx:Tracer.trace", self._trace)
        patch("torch.fx:Tracer.is_leaf_module", self._is_leaf)

    def is_scripted_here(self, module: nn.Module) -> bool:
        return module in self._sources

    def source_of(self, module: nn.Module) -> nn.Module:
        """A scripted model runs as the Python that it was compiled from, where swaps reach."""
        source = self._sources.get(module, module)
        if source is not module:
            for name, tensor in named_tensors(module).items():  # moving a model makes new buffers
                owner, _, leaf = name.rpartition(".")
                if getattr(source.get_submodule(owner), leaf) is not tensor:
                    setattr(source.get_submodule(owner), leaf, tensor)
            for name, part in module.named_modules():
                source.get_submodule(name).training = part.training
        return source

    def open_scripted_parts(self, model: nn.Module) -> None:
        for module in list(model.modules()) if self._sources else ():
            for name, child in list(children(module).items()):
                if (
                    child is not None
                    and child in self._sources
                    and not isinstance(module, torch.jit.ScriptModule)
                ):
                    children(module)[name] = self.source_of(child)

    def check(self, model: nn.Module, steps: int) -> None:
        """For a model that is about to be called, with its modules swapped."""
        if not isinstance(model, torch.jit.ScriptModule | fx.GraphModule):
            self._folder.mark(f"{type(model).__name__} is a model")
        for swap in (swap for swap in self._swaps.all if swap.target and not swap.is_loss):
            for name, module in _outermost_graphs(model, swap):
                if swap not in (checked := self._checked.setdefault(module, set())):
                    checked.add(swap)
                    if refusal := self._refusal(swap, module, Place.of(module, name)):
                        self._unreached.append(_Unreached(swap, steps, refusal))

    def finish(self, steps: int) -> None:
        """One that training went on to use is a teacher or a backbone. Any other is scored."""
        for one in self._unreached:
            if one.steps == steps:
                self._spec.refuse(one.refusal)
            self._swaps.note_missed("op_in_graph", one.swap.rewrite.target)

    def _refusal(self, swap: Swap, module: nn.Module, place: Place) -> InputError | None:
        if isinstance(module, torch.jit.ScriptModule):
            return self._of_script(swap, module)
        if isinstance(module, fx.GraphModule):
            return self._of_fx(swap, module, place)
        is_reached = swap.covers([place]) and _computes(type(module), swap)
        return (
            _out_of_reach(swap, f"the quantized {type(module).__name__}", place)
            if is_reached
            else None
        )

    def _of_script(self, swap: Swap, module: torch.jit.ScriptModule) -> InputError | None:
        has_mark = self._folder.has_mark
        if not has_mark(f"{getattr(module, 'original_name', '')} is a model"):
            return None  # another model: `Swaps` warns of that
        if has_mark(_TRACED) or has_mark(f"{swap.rewrite.label} was compiled in"):
            return None
        kinds = {getattr(part, "original_name", "") for part in module.modules()}
        graph, op = str(getattr(module, "inlined_graph", "")), _op_name(swap)
        has_op = swap.is_python or any(f"aten::{op}{end}(" in graph for end in ("", "_"))
        is_frozen = len(kinds) == 1  # its modules are gone
        if swap.target.__name__ in kinds or (has_op and (is_frozen or not swap.is_module)):
            return InputError(
                f"The code runs a TorchScript copy of its model, which has the original "
                f"{swap.rewrite.target}. Have it score the model itself, or make the copy with "
                "torch.jit.trace. PYTORCH_JIT=0 runs scripted code as Python."
            )
        return None

    def _of_fx(self, swap: Swap, module: fx.GraphModule, place: Place) -> InputError | None:
        for node in module.graph.nodes:
            stack = [*node.meta.get("nn_module_stack", {}).values()]
            library, _, op = str(node.target).partition(".")
            if library == "aten" and op.split(".")[0].rstrip("_") == _op_name(swap):
                if self._folder.has_mark(_TRACED):
                    return None
                if stack and self._folder.has_mark(f"{str(stack[0][1]).split('.')[-1]} is a model"):
                    return _out_of_reach(swap, "an exported copy of its model", place)
                self._swaps.note_missed("op_in_graph", swap.rewrite.target)
            elif node.op == "call_function" and stack and swap.rewrite.where:
                is_swapped = swap in self._swaps.by_function.get(node.target, ())
                if is_swapped and swap.covers([stack[-1][0]]) and not swap.covers([place]):
                    return _out_of_reach(
                        swap, "an FX graph that has inlined a module", stack[-1][0]
                    )
        return None

    def _script(self, native: Any, /, obj: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(obj, nn.Module) or isinstance(obj, torch.jit.ScriptModule):
            return native(obj, *args, **kwargs)
        model = self._adopt(obj)
        with without_counting(model):  # those hooks cannot be compiled
            scripted = native(model, *args, **kwargs)
        self._sources[scripted] = model
        vars(scripted)["forward"] = lambda *args, **kwargs: self.source_of(scripted)(
            *args, **kwargs
        )
        self._folder.mark(f"{type(obj).__name__} is a model")
        for swap in (swap for swap in self._swaps.all if swap.is_module):
            self._folder.mark(f"{swap.rewrite.label} was compiled in")
        return scripted

    def _record(
        self, keyword: str, bypasses_the_tap: bool, native: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """These list the model's modules and weights first, and may then call it unseen."""
        model, swaps = args[0] if args else kwargs.get(keyword), self._swaps
        if not isinstance(model, nn.Module) or swaps.paused or self._spec.runtime or active():
            return native(*args, **kwargs)
        if not swaps.knows(model):
            swaps.learn_names(self._adopt(model))
        self._folder.mark(_TRACED)
        with swaps if bypasses_the_tap else nullcontext():
            return native(*args, **kwargs)

    def _trace(self, native: Any, tracer: Any, /, root: Any, *args: Any, **kwargs: Any) -> Any:
        if is_making_a_graph() or self._swaps.paused:
            return native(tracer, root, *args, **kwargs)
        root = self._adopt(root) if isinstance(root, nn.Module) else root
        self._swaps.paused = True  # torch's functions are swapped when the graph runs
        try:
            return native(tracer, root, *args, **kwargs)
        finally:
            self._swaps.paused = False

    def _is_leaf(self, native: Any, tracer: Any, module: nn.Module, name: str) -> bool:
        """FX keeps a leaf as a module, so its swap is counted and scoped as in the model itself."""
        scope = [Place.of(module, name)]
        return native(tracer, module, name) or any(
            is_replacement(module, swap.rewrite)
            or (_is_scoped_op(swap) and swap.covers(scope) == bool(swap.rewrite.where))
            for swap in self._swaps.all
        )


def _out_of_reach(swap: Swap, what: str, place: str) -> InputError:
    return InputError(
        f"The code runs {what} at {place}. That computes the original {swap.rewrite.target}, where "
        "no rewrite can reach, so its score would not be the variant's. Leave that place out with "
        "where or except, or make the change in the source and use --against."
    )


def _outermost_graphs(model: nn.Module, swap: Swap) -> Iterator[tuple[str, nn.Module]]:
    """And the quantized layers, which are as opaque. A replacement's own are none of these."""
    left: list[str] = []
    for name, module in model.named_modules():
        if any(f"{name}.".startswith(prefix) for prefix in left):
            continue
        is_own = is_replacement(module, swap.rewrite)
        is_closed = isinstance(module, torch.jit.ScriptModule) or is_quantized(module)
        if is_own or is_closed:
            left.append(f"{name}." if name else "")
        if not is_own and (is_closed or isinstance(module, fx.GraphModule)):
            yield name, module


def _op_name(swap: Swap) -> str:
    """As ATen has it, where the name of the function or the class tells."""
    return str(getattr(swap.target, "__name__", "")).lower().strip("_")


def _computes(kind: type, swap: Swap) -> bool:
    """Whether a quantized layer stands for the swap's target: `ConvReLU2d` does for two."""
    name, op = kind.__name__.lower(), _op_name(swap).replace("_", "")
    is_torchs = str(getattr(swap.target, "__module__", None) or "torch").startswith("torch")
    return is_torchs and (
        op == name.replace("relu", "") or (op == "relu" and op in name.replace("relu6", ""))
    )


def _is_scoped_op(swap: Swap) -> bool:
    return not swap.is_module and bool(swap.rewrite.where or swap.rewrite.left_out)
