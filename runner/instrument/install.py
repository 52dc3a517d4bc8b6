"""Finding the model in code that we do not control, and putting the rewrites in force in it.

A model is any module with parameters that is called from outside every other model. So a metric
or a transform is left alone, and a loss unless a rewrite names it.
"""

import os
import sys
import threading
import time
import traceback
from contextlib import nullcontext, suppress
from functools import partial
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from runner.analysis.errors import InputError
from runner.cache.recording import ReadRecorder, unrecorded
from runner.instrument import ranks
from runner.instrument.arm_runtime import ArmRuntime
from runner.instrument.changed_weights import ChangedWeights, weights_before_swaps
from runner.instrument.methods import (
    WRAPPERS,
    computes_outputs,
    intercept_methods,
    is_the_models,
    methods_left_out,
    running_owner,
)
from runner.instrument.observers.first_steps import FirstSteps
from runner.instrument.observers.outputs import Evaluating
from runner.instrument.observers.precision import precision_warnings
from runner.instrument.observers.samples import Sampler
from runner.instrument.observers.shipping import warn_of_saved_models
from runner.instrument.observers.traces import is_plain
from runner.instrument.patching import wrap
from runner.instrument.spec import RunSpec
from runner.instrument.targets import Targets
from runner.instrument.torchscript import Scripting
from runner.instrument.watching import FIRST_STEPS, Watch
from runner.rewriting.in_force import OUTSIDE, SwapMode, active
from runner.rewriting.resolved import Swap, is_loss
from runner.rewriting.swaps import Computation, Swaps

_UNREGISTERED = "(no attribute of the model)"


class _Where(threading.local):
    in_model = in_method = in_stand_in = in_backward = False


class Hooks:
    def __init__(self, spec: RunSpec) -> None:
        self._spec, self._where = spec, _Where()
        own = partial(Swaps, () if spec.receive else spec.rewrites)
        self._swaps = (spec.shadow or own)(look_up=False)
        self._watch = Watch(spec, self._swaps)
        self._targets = Targets(self._swaps, spec)
        self._weights = ChangedWeights(self._swaps, spec, lambda: self._watch.steps)
        self._first_steps = FirstSteps(spec, self._swaps, self._watch)
        self._native_call, self._pid = nn.Module.__call__, os.getpid()
        self._sampler = Sampler(spec, self._native_call, self._targets) if spec.receive else None
        self._scripting = Scripting(self._swaps, spec)
        self._roots: WeakKeyDictionary[nn.Module, nn.Module] = WeakKeyDictionary()
        """The replacement of each module that the code itself calls."""
        self._owners: WeakKeyDictionary[nn.Module, ref[nn.Module]] = WeakKeyDictionary()
        """The whole model that each module is part of."""
        self._evaluating = Evaluating(spec) if spec.outputs_to else None
        self._runtime = ArmRuntime(spec, self._watch.warnings.setdefault)

    def install(self) -> None:
        torch.backends.cudnn.deterministic = True
        ranks.take_turns_on_ports(self._spec.folder)
        wrap(nn.Module, "__call__", self._call)
        wrap(torch, "compile", self._compile_nothing)
        if self._sampler:
            self._sampler.install()
            if self._spec.wanted:
                wrap(nn.Module, "__init__", intercept_methods(self._sample_method))
            return
        wrap(torch.autograd, "backward", self._backward)
        wrap(torch.amp.GradScaler, "scale", self._scale)
        wrap(sys, "excepthook", self._report_error)
        if torch.distributed.is_available():
            wrap(torch.distributed.distributed_c10d, "_update_default_pg", self._join_group)
        register_optimizer_step_pre_hook(self._watch.optimizer_step)
        os.register_at_fork(after_in_child=self._watch.forked)
        assert ReadRecorder.current
        ReadRecorder.current.at_exit.append(self._end)
        if self._evaluating:
            self._evaluating.install()
        if self._swaps.all:
            SwapMode.everywhere, self._swaps.after_call = self._swaps, self._after_rewrite
            self._swaps.on_bad_input = self._spec.refuse
            self._weights.install()
            wrap(nn.Module, "__init__", intercept_methods(self._method))
            wrap(torch.jit, "script", partial(self._scripting.script, self._swap_before_scripting))
            self._targets.watch()
            if not (self._spec.runtime or self._spec.shadow):
                warn_of_saved_models(self._swaps, self._watch.warnings.setdefault)

    def _call(self, native: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._swaps.paused:
            return native(module, *args, **kwargs)
        where = self._where
        inside = where.in_model or (not where.in_method and active() is not None)
        if not inside and not where.in_stand_in and self._is_model(module):
            where.in_model = True
            try:
                forward = self._sampler.forward if self._sampler else self._forward
                return forward(module, args, kwargs)
            finally:
                where.in_model = False
        if isinstance(module, self._targets.classes) and not self._swaps.knows(module):
            if not where.in_stand_in and (inside or self._takes_part(module, args)):
                return self._stand_in(module, args, kwargs, _UNREGISTERED if inside else OUTSIDE)
        return native(module, *args, **kwargs)

    def _is_model(self, module: nn.Module) -> bool:
        # Lightning's DDP runs a whole step, with its metrics, as the module's forward.
        if isinstance(module, (*WRAPPERS, ParametrizationList)) or (
            "forward" in vars(module) and hasattr(module, "training_step")
        ):
            return False
        if any(
            weight is not None for part in module.modules() for weight in part._parameters.values()
        ):
            return True
        scores = is_loss(type(module)) or (hasattr(module, "update") and hasattr(module, "compute"))
        return getattr(module, "_is_replica", False) or (self._swaps.knows(module) and not scores)

    def _takes_part(self, module: nn.Module, args: Any) -> bool:
        """A transform gets no gradient, and a loss or a layer between two models does."""
        learns = any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        return learns or module in self._swaps.replaced or is_loss(type(module))

    def _stand_in(self, module: nn.Module, args: Any, kwargs: Any, place: str) -> Any:
        if (new := self._swaps.replaced.get(module)) is None:
            new = self._weights.adopt(module, place=place)
        self._where.in_stand_in = True
        try:
            return self._native_call(new.train(module.training), *args, **kwargs)
        finally:
            self._where.in_stand_in = False

    def _method(self, original: FunctionType, args: Any, kwargs: Any) -> Any:
        where = self._where
        outermost = not (where.in_model or where.in_method or where.in_stand_in or active())
        outermost &= not self._swaps.paused
        if outermost and args and isinstance(args[0], nn.Module) and self._swaps.by_function:
            tensors = bool(_tensors((args[1:], kwargs)))
            if self._is_model(args[0]) and is_the_models(
                original, args[0], self._ops, has_tensors=tensors
            ):
                where.in_method = True
                try:
                    with self._swaps:
                        return original(*args, **kwargs)
                finally:
                    where.in_method = False
        return original(*args, **kwargs)

    def _sample_method(self, original: FunctionType, args: Any, kwargs: Any) -> Any:
        assert self._sampler
        whole = args and isinstance(args[0], nn.Module) and _tensors((args[1:], kwargs))
        if (
            self._where.in_model
            or self._sampler.is_done
            or not (whole and self._is_model(args[0]) and computes_outputs(original))
        ):
            return original(*args, **kwargs)
        self._where.in_model = True
        try:
            return self._sampler.forward(args[0], args[1:], kwargs, original)
        finally:
            self._where.in_model = False

    def _forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        watch, swaps, evaluating = self._watch, self._swaps, self._evaluating
        if evaluating:
            evaluating.before_model(args, kwargs)
        with watch.bookkeeping():
            if not (watch.calls and (swaps.knows(module) or module in self._roots)):
                self._first_call(module, args, kwargs)
            model = self._roots.get(module, module)
            if model.training != module.training:
                model.train(module.training)
            whole = self._owners[model]() if model in self._owners else None
            watch.before_model(model if whole is None else whole, _tensors((args, kwargs)))
            if ReadRecorder.current:
                ReadRecorder.current.downloading = False
            if watch.calls < 64:
                watch.warnings.update(dict.fromkeys(precision_warnings()))
        compute = partial(self._compute, module, model, args, kwargs)
        if evaluating:
            with watch.bookkeeping():
                name = evaluating.name_of(
                    module if whole is None or module in self._roots else whole,
                    swaps.place_of(model),
                )
            layers = self._runtime.shows_layers
            output = evaluating.forward(name, model, compute, args, kwargs, layers=layers)
        else:
            output = compute()
        with watch.bookkeeping():
            watch.after_model(model, _tensors(output))
        if evaluating:
            evaluating.after_model()
        return output

    def _compute(self, module: nn.Module, model: nn.Module, args: Any, kwargs: Any) -> Any:
        """`model` is `module`, or its replacement."""

        def forward(*args: Any, **kwargs: Any) -> Any:
            with nullcontext() if self._where.in_method else self._swaps:
                return self._native_call(model, *args, **kwargs)

        if self._runtime.is_in_use:
            return self._runtime.run(model, forward, args, kwargs)
        with self._watch.tracing(module):
            return forward(*args, **kwargs)

    def _first_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Put the rewrites in force in a model that has not been seen before."""
        if getattr(module, "_is_replica", False):  # DataParallel's, made anew for each pass
            self._swaps.learn_names(module)
            return
        if not self._watch.calls:
            self._mark_computing()
            self._targets.look_up_all(patient=True)
            self._import_replacements()
            ranks.separate_output(self._spec.folder)
            ranks.report_when_terminated()
        if self._scripting.is_swapped(module):
            self._swaps.learn_names(module)
            self._watch.new_model(module, set(module.parameters()))
            return
        model = owner if (owner := running_owner(module)) is not None else module
        before = weights_before_swaps(model)
        if any(weight.device.type == "mps" for weight in before):
            self._spec.refuse(
                "The model is on Apple's MPS, which seedtrial does not support: Metal is not "
                "safe in a forked process. Have the code use the CPU."
            )
        adopted = self._weights.adopt(model) if self._swaps.all else self._swaps.adopt(model)
        if (new := self._swaps.replaced.get(module)) is not None:
            self._roots[module] = new
        self._owners.update(dict.fromkeys(adopted.modules(), ref(adopted)))
        if self._spec.runtime:
            self._runtime.prepare(adopted, is_called_whole=model is module)
        self._watch.new_model(adopted, before)
        for method in methods_left_out(model, self._ops):
            self._swaps.note_missed(
                f"{method} mentions a swapped function, which is left as it is there unless a "
                "forward calls it. If that use is part of the model, move it into a forward."
            )

    @property
    def _ops(self) -> frozenset[str]:
        return frozenset(getattr(function, "__name__", "") for function in self._swaps.by_function)

    def _swap_before_scripting(self, model: nn.Module) -> nn.Module:
        known = self._swaps.knows(model)
        self._targets.look_up_all(patient=True)
        adopted = self._weights.adopt(model, at_call=False)
        if not known:
            self._swaps.forget_names(adopted)
        return adopted

    def _import_replacements(self) -> None:
        try:
            for swap in self._swaps.all:
                _ = swap.target and swap.replacement
        except InputError as error:
            self._spec.refuse(error)

    def _mark_computing(self) -> None:
        with unrecorded(), suppress(OSError):
            self._spec.folder.model_ran.open("x").close()

    def _after_rewrite(self, swap: Swap, place: str, output: Any, original: Computation) -> Any:
        if not swap.fired:
            self._mark_computing()
            self._watch.write(firing=(swap.rewrite.label, place))  # it may never write again
        return self._watch.losses.after_call(swap, place, output, original)

    def _backward(self, native: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._where.in_backward or torch._C._current_graph_task_id() >= 0:
            return native(tensors, *args, **kwargs)
        with self._watch.bookkeeping():
            if not self._watch.steps and self._watch.calls:
                self._targets.look_up_all(patient=False)
            self._watch.backward(_tensors(tensors))
            if self._watch.steps == FIRST_STEPS and self._watch.calls:
                self._first_steps.taken(self._watch.models)
        self._where.in_backward = True
        try:
            return native(tensors, *args, **kwargs)
        finally:
            self._where.in_backward = False

    def _scale(self, native: Any, scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled():
            with self._watch.bookkeeping():
                self._watch.health.scaling(_tensors(outputs))
        return native(scaler, outputs)

    def _join_group(self, native: Any, group: Any) -> None:
        native(group)
        if group is not None:
            ranks.separate_output(self._spec.folder)
            self._watch.joined_group()
        else:  # gloo's threads need the GIL to drop their last work, and its destructor holds it
            time.sleep(0.1)

    def _compile_nothing(self, native: Any, *args: Any, **kwargs: Any) -> Any:
        self._watch.warnings["torch.compile was turned off: it may undo the op under test."] = None
        return native(*args, **kwargs | {"disable": True})

    def _report_error(self, native: Any, kind: Any, error: Any, trace: Any) -> None:
        self._watch.error = traceback.format_exception_only(kind, error)[-1].strip()
        native(kind, error, trace)

    def _end(self) -> None:
        if self._first_steps.timer:
            self._first_steps.timer.cancel()
        if os.getpid() != self._pid and not (self._watch.calls or any(self._swaps.fired.values())):
            return  # a data loader's worker
        if self._evaluating:
            self._evaluating.end()
        self._watch.write(ended=True)
        self._swaps.finish()
        if self._watch.trained():
            self._weights.check_trained()


def _tensors(tree: Any) -> list[Tensor]:
    leaves = [tree] if isinstance(tree, Tensor) else tree_leaves(tree)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and is_plain(leaf)]
