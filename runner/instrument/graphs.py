"""Models that the script turns into graphs, with TorchScript, FX or `torch.export`.

No module is called inside a graph, so a swap must be in it from the start. A graph that has the
original op, and was made from the model under test, is refused.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import fx, nn

from runner.analysis.tensors.torch_internals import children, is_making_a_graph
from runner.cache.recording import unrecorded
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


class Graphs:
    def __init__(
        self, swaps: Swaps, spec: RunSpec, adopt: Callable[[nn.Module], nn.Module]
    ) -> None:
        self._swaps, self._spec, self._adopt = swaps, spec, adopt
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

    def check(self, model: nn.Module) -> None:
        """For a model that is about to be called, with its modules swapped."""
        if not isinstance(model, torch.jit.ScriptModule | fx.GraphModule):
            self._mark(f"{type(model).__name__} is a model")
        for swap in (swap for swap in self._swaps.all if swap.target and not swap.is_loss):
            for name, module in _outermost_graphs(model, swap):
                place = Place.of(module, name)
                if isinstance(module, torch.jit.ScriptModule):
                    self._check_script(swap, module, place)
                elif isinstance(module, fx.GraphModule):
                    self._check_fx(swap, module, place)
                elif swap.covers([place]) and _computes(type(module), swap):
                    self._refuse(swap, f"the quantized {type(module).__name__} at {place}")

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
        self._mark(f"{type(obj).__name__} is a model")
        for swap in (swap for swap in self._swaps.all if swap.is_module):
            self._mark(f"{swap.rewrite.label} was compiled in")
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
        self._mark(_TRACED)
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

    def _check_script(self, swap: Swap, module: torch.jit.ScriptModule, place: Place) -> None:
        is_whole = self._has_mark(f"{getattr(module, 'original_name', '')} is a model")
        if not is_whole:
            return  # another model, such as a teacher: `Swaps` warns of that
        if self._has_mark(f"{swap.rewrite.label} was compiled in"):
            return
        if self._has_mark(_TRACED):
            return
        kinds = {getattr(part, "original_name", "") for part in module.modules()}
        graph = str(getattr(module, "inlined_graph", ""))
        op = _op_name(swap)
        has_op = swap.is_python or any(f"aten::{op}{end}(" in graph for end in ("", "_"))
        if swap.target.__name__ in kinds or (has_op and (not swap.is_module or len(kinds) == 1)):
            self._spec.refuse(
                f"The code runs a TorchScript copy of its model, which has the original "
                f"{swap.rewrite.target}. Have it score the model itself, or make the copy with "
                "torch.jit.trace. PYTORCH_JIT=0 runs scripted code as Python."
            )

    def _check_fx(self, swap: Swap, module: fx.GraphModule, place: Place) -> None:
        for node in module.graph.nodes:
            stack = [*node.meta.get("nn_module_stack", {}).values()]
            is_exported = str(node.target).startswith("aten.")
            if is_exported and self._has_mark(_TRACED):
                return
            if is_exported and str(node.target).split(".")[1].rstrip("_") == _op_name(swap):
                if stack and self._has_mark(f"{str(stack[0][1]).split('.')[-1]} is a model"):
                    self._refuse(swap, "an exported copy of its model")
                self._swaps.note_missed("graph_from_elsewhere", swap.rewrite.target)
            elif node.op == "call_function" and stack and swap.rewrite.where:
                is_swapped = swap in self._swaps.by_function.get(node.target, ())
                if is_swapped and swap.covers([stack[-1][0]]) and not swap.covers([place]):
                    self._refuse(
                        swap, f"an FX graph of its model, in which {stack[-1][0]} is inlined"
                    )

    def _refuse(self, swap: Swap, what: str) -> NoReturn:
        self._spec.refuse(
            f"The code runs {what}. That computes the original {swap.rewrite.target}, where no "
            "rewrite can reach, so its score would not be the variant's. Leave that place out with "
            "where or except, or make the change in the source and use --against."
        )

    def _mark(self, fact: str) -> None:
        with unrecorded():
            self._spec.folder.mark(fact)

    def _has_mark(self, fact: str) -> bool:
        with unrecorded():
            return self._spec.folder.has_mark(fact)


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
