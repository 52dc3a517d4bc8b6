"""Putting a run's rewrites in force in whatever models the script makes, in whatever way."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn

from runner.analysis.errors import InputError
from runner.analysis.tensors.gpus import is_capturing
from runner.analysis.tensors.torch_internals import (
    all_weights,
    in_autograd_function,
    running_modules,
    untraced,
    without_modes,
)
from runner.analysis.tensors.walking import tensors_in
from runner.instrument.changed_weights import ChangedWeights
from runner.instrument.fused_layers import FUSED, FusedLayers
from runner.instrument.graphs import Graphs
from runner.instrument.holders import Holders
from runner.instrument.methods import is_the_models, methods_left_out
from runner.instrument.models import computes_a_score, has_weights
from runner.instrument.scopes import Scopes
from runner.instrument.spec import RunSpec
from runner.instrument.targets import Targets
from runner.patches import patch
from runner.rewriting.in_force import OUTSIDE, SwapMode, active
from runner.rewriting.replacements import is_replacement
from runner.rewriting.resolved import Swap, is_loss
from runner.rewriting.swaps import Computation, Swaps

_UNREGISTERED = "(no attribute of the model)"


class Swapper:
    """In the baseline it has no swaps, and calls each module as it is."""

    def __init__(self, spec: RunSpec, steps: Callable[[], int]) -> None:
        self._spec, self._steps = spec, steps
        self.swaps = (spec.shadow or partial(Swaps, spec.rewrites))(look_up=False)
        self.targets, self.holders = Targets(self.swaps, spec), Holders()
        self.after_rewrite: Callable[[Swap, str, Any, Computation], Any] = self.swaps.after_call
        """As `Swaps.after_call`."""
        self._weights = ChangedWeights(self.swaps, spec, steps)
        self._scopes = Scopes(
            self.swaps, self.holders, spec.folder, self._weights.is_left_untrained
        )
        self._graphs = Graphs(self.swaps, spec, self._adopt_early)
        self._fused, self._thread = FusedLayers(self.swaps), threading.local()
        self._adopted_at: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
        self._loaded: WeakSet[nn.Module] = WeakSet()
        self._strangers: WeakSet[nn.Module] = WeakSet()
        """Modules that ran inside a model, and are no part of it."""

    def install(self, first_fired: Callable[[str, str], None]) -> None:
        """`first_fired` gets a rewrite's label and place, before its first call is counted."""
        if not self.swaps.all:
            return

        def after_call(swap: Swap, place: str, output: Any, original: Computation) -> Any:
            if in_autograd_function():
                self.swaps.note_missed("op_in_autograd_function", swap.rewrite.target, place)
            if not swap.fired:
                first_fired(swap.rewrite.label, place)
            return self.after_rewrite(swap, place, output, original)

        SwapMode.everywhere, self.swaps.after_call = self.swaps, after_call
        self.swaps.on_bad_input, self.swaps.keeps_objects = self._spec.refuse, True
        self.swaps.is_always_a_mode = False
        self.holders.install(follows_copies=bool(self._scopes.patterns))
        self._weights.install()
        self._graphs.install()
        patch("torch.nn:Module.load_state_dict", self._load)
        patch("torch.distributed.fsdp:fully_shard", self._shard)
        patch("torch.distributed._composable.fsdp:fully_shard", self._shard)
        patch("torch.cuda:make_graphed_callables", self._make_graphed)
        self.targets.watch()

    @property
    def in_stand_in(self) -> bool:
        return getattr(self._thread, "in_stand_in", False)

    def adopt(self, model: nn.Module) -> nn.Module:
        """Swap the modules of a model that is about to be called. Returns what is to run."""
        if not self.swaps.all or self._graphs.is_scripted_here(model):
            return model
        with self._working(), _leaving_a_capture_alone(model):
            self.targets.look_up_all(patient=True)
            for swap in self.swaps.all:
                _ = swap.target and swap.replacement
            self._graphs.open_scripted_parts(model)
            self._scopes.name(model, may_be_unfinished=not self._steps())
            adopted = self._weights.adopt(model)
            self.holders.add_all(adopted)
            self._graphs.check(adopted, self._steps())
            self._adopted_at[adopted] = self._scopes.layouts_named
            for method in methods_left_out(model, self._op_names):
                self.swaps.note_missed("method_left_out", method)
        return adopted

    def ready(self, called: nn.Module, model: nn.Module) -> nn.Module:
        """What runs in place of a module that the script calls, in a model that was adopted."""
        if not self.swaps.all:
            return called
        if self._adopted_at.get(model) != self._scopes.layouts_named:
            self.adopt(model)
        module = self._graphs.source_of(called)
        if module is not called and not self.swaps.knows(module):
            self.adopt(module)
        return self._replacement(module)

    def call_model(self, native: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with self.swaps if self.swaps.all and active() is not self.swaps else nullcontext():
            if isinstance(module, FUSED):
                return self._fused.call(native, module, *args, **kwargs)
            return native(module, *args, **kwargs)

    def call_unobserved(self, native: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """With the rewrites in force, for a call that is not one of the run's own."""
        return self.call_model(native, self._replacement(module), *args, **kwargs)

    def replicate(self, native: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """The replicas of a model for several GPUs, each with its swaps and its names."""
        is_known = self.swaps.knows(model) or model in self.swaps.replaced
        model = self._replacement(model) if is_known else self.adopt(model)
        replicas = native(model, *args, **kwargs)
        for replica in replicas if self.swaps.all else ():
            self.swaps.share_names(model, replica)
        return replicas

    def is_ordinary_layer(self, module: nn.Module) -> bool:
        """Inside a model, nothing needs doing when it is called."""
        return not isinstance(module, FUSED) and (not self.swaps.all or self.swaps.knows(module))

    def call_layer(
        self, native: Any, module: nn.Module, args: Any, kwargs: Any, *, in_a_model: bool
    ) -> Any:
        """For a module inside a model, and for one that is no model, such as a loss."""
        if isinstance(module, FUSED):
            native = partial(self._fused.call, native)
        if not self.swaps.all or self.in_stand_in:
            return native(module, *args, **kwargs)
        if in_a_model and not self.swaps.knows(module) and module not in self._strangers:
            self._adopt_if_added(module)
        if not in_a_model and self._is_part_of_a_model(module):
            if not (self.swaps.knows(module) or module in self.swaps.replaced):
                self.adopt(module)
            with self._standing_in():
                return self.call_model(native, self._replacement(module), *args, **kwargs)
        if isinstance(module, self.targets.classes) and not self.swaps.knows(module):
            is_new = any(is_replacement(module, swap.rewrite) for swap in self.swaps.all)
            if not is_new and (in_a_model or self._takes_part(module, args)):
                if module not in self.swaps.replaced:
                    self._adopt_alone(module, _UNREGISTERED if in_a_model else OUTSIDE, args)
                with self._standing_in():
                    return native(self._replacement(module), *args, **kwargs)
        return native(module, *args, **kwargs)

    def reaches(self, method: FunctionType, model: nn.Module, *, has_tensors: bool) -> bool:
        """Whether swaps of torch's functions act in this method of a model."""
        ops = self._op_names
        return bool(ops) and is_the_models(method, model, ops, has_tensors=has_tensors)

    def check_graphs(self) -> None:
        """Once the script has ended."""
        self._graphs.finish(self._steps())

    def finish(self, *, trained: bool) -> None:
        self.swaps.finish()
        if trained:
            self._weights.check_trained()

    @property
    def _op_names(self) -> frozenset[str]:
        return frozenset(getattr(function, "__name__", "") for function in self.swaps.by_function)

    def _replacement(self, module: nn.Module) -> nn.Module:
        """One that no model holds takes its mode from the module that it stands for."""
        new = module
        for _ in self.swaps.all:  # one rewrite may replace another's replacement
            new = self.swaps.replaced.get(new, new)
        if new is not module and new.training != module.training:
            if self.holders.outermost(new) is new:
                new.train(module.training)
        return new

    def _adopt_alone(self, module: nn.Module, place: str, args: Any) -> None:
        """With no weights and no model, only its input tells which device it is on."""
        inputs = [] if has_weights(module) else tensors_in(args)
        with self._working(), _leaving_a_capture_alone(module):
            replacement = self._weights.adopt(module, place=place, at_call=place == OUTSIDE)
            if inputs and replacement.state_dict():
                replacement.to(inputs[0].device)

    def _adopt_if_added(self, module: nn.Module) -> None:
        """The script may put a module into a model that has been called, as a new head."""
        for model in reversed([*running_modules()]):
            if model in self._adopted_at and module in set(model.modules()):
                self.adopt(model)
                return
        self._strangers.add(module)
        self._scopes.name_unregistered(module)

    def _is_part_of_a_model(self, module: nn.Module) -> bool:
        """For one without weights, such as an activation, in a model that has not been called."""
        if has_weights(module) or computes_a_score(module):  # the first is a wrapper
            return False
        return module in self._loaded or any(map(has_weights, self.holders.above(module)))

    def _takes_part(self, module: nn.Module, args: Any) -> bool:
        """A transform gets no gradient, and a loss or a layer between two models does."""
        learns = any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        return learns or module in self.swaps.replaced or is_loss(type(module))

    @contextmanager
    def _standing_in(self) -> Iterator[None]:
        self._thread.in_stand_in = True
        try:
            yield
        finally:
            self._thread.in_stand_in = False

    @contextmanager
    def _working(self) -> Iterator[None]:
        """A replacement is made as the script would make it, but unseen by modes and traces."""
        try:
            with without_modes(), untraced():
                yield
        except InputError as error:
            self._spec.refuse(error)

    def _adopt_early(self, model: nn.Module) -> nn.Module:
        """Before its first call, when it may yet become part of a larger model."""
        with self._working():
            known = self.swaps.knows(model)
            self.targets.look_up_all(patient=True)
            self._graphs.open_scripted_parts(model)
            self._scopes.name(model, may_be_unfinished=not self._steps())
            adopted = self._weights.adopt(model, at_call=False)
            if not known:
                self.swaps.forget_names(adopted)
        return adopted

    def _load(
        self, native: Any, model: nn.Module, /, state_dict: Any, *args: Any, **kw: Any
    ) -> Any:
        is_ours = self._weights.is_busy or self.swaps.paused
        if isinstance(state_dict, Mapping) and not (is_ours or self.swaps.knows(model)):
            with self._working():
                self._scopes.name_if_known(model, state_dict)
            self._loaded.update(model.modules() if has_weights(model) else ())
        return native(model, state_dict, *args, **kw)

    def _shard(self, native: Any, /, module: Any, **options: Any) -> Any:
        """FSDP shards the weights that are there now, and averages no others' gradients."""
        given = [module] if isinstance(module, nn.Module) else list(module)
        self.targets.look_up_all(patient=True)
        for one in given:
            if any(isinstance(m, self.targets.classes) for m in one.modules()):
                self._adopt_early(self.holders.outermost(one))
        swapped = list(map(self._replacement, given))
        return native(swapped[0] if isinstance(module, nn.Module) else swapped, **options)

    def _make_graphed(self, native: Any, /, callables: Any, *args: Any, **kwargs: Any) -> Any:
        """It lists a module's weights before it calls the module."""
        given = callables if isinstance(callables, tuple) else (callables,)
        for module in (one for one in given if isinstance(one, nn.Module)):
            if not self.swaps.knows(module):
                self.adopt(self.holders.outermost(module))
        return native(callables, *args, **kwargs)


@contextmanager
def _leaving_a_capture_alone(model: nn.Module) -> Iterator[None]:
    """Weights that are made in a CUDA graph would be made again by each replay."""
    if not is_capturing():
        yield
        return
    refusal = InputError(
        "The model is first called while a CUDA graph is captured, where a module with weights "
        "cannot be swapped. Call it once before the capture, as a warm-up does."
    )
    before = all_weights(model), set(model.buffers())
    try:
        yield
    except RuntimeError as error:
        raise refusal from error
    if before != (all_weights(model), set(model.buffers())):
        raise refusal
