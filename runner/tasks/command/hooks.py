"""Finding the model in code that we do not control, and putting the rewrites in force in it.

A model is any module with parameters that is called from outside every other model. So a loss,
a metric or a transform is left alone.
"""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from runner.analysis.errors import InputError
from runner.analysis.numerics.state import random_state_kept, weights_fingerprint
from runner.cache.fingerprints import fingerprint
from runner.rewriting.rewrite import Rewrite
from runner.rewriting.swaps import Swaps, active
from runner.store.results import Outcome, Status
from runner.tasks.command.details import CommandDetails, Observed
from runner.tasks.interface import Sample

_MODELS_HASHED = 8


class Hooks:
    def __init__(self, rewrites: Sequence[Rewrite], script: str | None) -> None:
        self._rewrites, self._script = rewrites, script
        self._swaps = Swaps(())
        self._call = nn.Module.__call__
        self._inside = threading.local()
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._models: dict[nn.Module, str] = {}
        """The first few, each with its weights' fingerprint at its first call."""
        self._initial_weights: str | None = None
        self._random_state: str | None = None
        self._traces: dict[tuple[bool, bool], _OpRecorder] = {}
        self._warnings: dict[str, None] = {}

    def install(self) -> None:
        start, compile_ = torch.optim.Optimizer.__init__, torch.compile

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if getattr(self._inside, "now", False) or active() or not self._is_model(module):
                return self._call(module, *args, **kwargs)
            self._inside.now = True
            try:
                return self._forward(module, args, kwargs)
            finally:
                self._inside.now = False

        def make_optimizer(optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
            start(optimizer, *args, **kwargs)
            self._optimizers.add(optimizer)

        def compile_nothing(*args: Any, **kwargs: Any) -> Any:
            self._warnings["torch.compile was turned off: it may undo the op under test."] = None
            kwargs["disable"] = True
            return compile_(*args, **kwargs)

        _patch(nn.Module, "__call__", call)
        _patch(torch.optim.Optimizer, "__init__", make_optimizer)
        _patch(torch, "compile", compile_nothing)

    def outcome(self) -> Outcome:
        """All that is known before the score has been read."""
        observed = Observed()
        if self._models:
            final = [weights_fingerprint(model) for model in self._models]
            observed = Observed(
                random_state=self._random_state,
                ops=fingerprint([trace.calls for trace in self._traces.values()]),
                final_weights=fingerprint(final),
                trained=final != list(self._models.values()),
            )
        return Outcome(
            status=Status.FINISHED,
            fired=self._swaps.fired,
            warnings=[*self._swaps.missed, *self._warnings],
            initial_weights=self._initial_weights,
        ).with_details(CommandDetails(observed=observed))

    def first_call(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        """Put the rewrites in force in a model that has not been seen before."""
        if not self._models:
            with random_state_kept():
                self._swaps = Swaps(self._rewrites)
        if owner := _running_owner(model):
            self._swaps.note_missed(
                f"{type(owner).__name__} is run through a method and not called, so the rewrites "
                "reach its submodules but no function in its own code. Call model(x)."
            )
            model = owner
        if not self._models:
            self._initial_weights = weights_fingerprint(model)
            self._random_state = fingerprint(torch.get_rng_state().numpy().tobytes())
        known = len(self._swaps.replaced)
        adopted = self._swaps.adopt(model)
        if len(self._models) < _MODELS_HASHED:
            self._models[adopted] = weights_fingerprint(adopted)
        for old, new in list(self._swaps.replaced.items())[known:]:
            self._add_to_optimizer(old, new, adopted)

    def _is_model(self, module: nn.Module) -> bool:
        return self._swaps.knows(module) or next(module.parameters(), None) is not None

    def _forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not self._swaps.knows(module):
            if self._script:  # so that a rewrite can name a class that the script itself defines
                sys.modules.setdefault(Path(self._script).stem, sys.modules["__main__"])
            if any(weight.device.type == "mps" for weight in module.parameters()):
                raise InputError(
                    "The model is on Apple's MPS, which seedtrial does not support: Metal is not "
                    "safe in a forked process. Have the code use the CPU."
                )
            self.first_call(module, args, kwargs)
        model = self._swaps.replaced.get(module, module)
        if model.training != module.training:
            model.train(module.training)
        mode, trace = (module.training, torch.is_grad_enabled()), None
        if mode not in self._traces:
            trace = self._traces[mode] = _OpRecorder()
            self._note_precision()
        with trace or nullcontext(), self._swaps:
            return self._call(model, *args, **kwargs)

    def _add_to_optimizer(self, old: nn.Module, new: nn.Module, model: nn.Module) -> None:
        """The optimizer was made before the swap, and lacks any weight that the swap added."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        held = {id(weight) for group in groups for weight in group["params"]}
        added = [p for p in new.parameters() if p.requires_grad and id(p) not in held]
        own = {id(weight) for weight in old.parameters()}
        neighbours = own or {id(weight) for weight in model.parameters()}
        for group in groups:
            if any(id(weight) in neighbours for weight in group["params"]):
                group["params"] += [weight for weight in added if id(weight) not in own]
                return

    def _note_precision(self) -> None:
        if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
            self._warnings["The code asks for mixed precision, which may drown the rewrite."] = None
        backends: Any = torch.backends
        convolutions = torch.cuda.is_initialized() and backends.cudnn.conv.fp32_precision == "tf32"
        tf32 = convolutions or backends.cuda.matmul.fp32_precision == "tf32"
        if tf32 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0":
            warning = (
                "The code runs with TF32, which on a GPU may drown the rewrite. "
                "NVIDIA_TF32_OVERRIDE=0 turns it off."
            )
            self._warnings[warning] = None


class FirstCall(Hooks):
    """Hands over the model and its batch at the first forward pass."""

    def __init__(self, receive: Callable[[Sample], NoReturn], script: str | None) -> None:
        super().__init__((), script)
        self._receive = receive

    def first_call(self, model: nn.Module, args: Any, kwargs: Any) -> NoReturn:
        _patch(nn.Module, "__call__", self._call)
        backends: Any = torch.backends
        if backends.fp32_precision == "none":  # or the older switch would clash with the code's
            backends.cudnn.allow_tf32 = False
        batch = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        self._receive(Sample(model, model, batch))


class _OpRecorder(TorchFunctionMode):
    """The ops of one forward pass, with those of their arguments that are not tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        values = (*args, *(kwargs or {}).values())
        plain = [value for value in values if isinstance(value, int | float | str)]
        self.calls.append(f"{getattr(func, '__name__', '')}{plain}")
        return func(*args, **kwargs or {})


def _running_owner(module: nn.Module) -> nn.Module | None:
    """The outermost module that holds this one and has a method running, as in model.forward(x)."""
    owner = None
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_varnames[:1] == ("self",) and frame.f_code.co_name != "__init__":
            other = frame.f_locals.get("self")
            if (
                isinstance(other, nn.Module)
                and other is not module
                and module in set(other.modules())
            ):
                owner = other
        frame = frame.f_back
    return owner


def _patch(owner: Any, name: str, value: Any) -> None:
    setattr(owner, name, value)
