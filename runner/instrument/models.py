"""Telling the script's models from its other modules, and naming them alike in both arms.

A model is any module with weights that is called from outside every other model. So a metric or a
transform is none.
"""

import itertools
from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from runner.analysis.tensors.torch_internals import (
    children,
    is_replica,
    name_as_written,
    own_weights,
)
from runner.instrument.methods import is_wrapper
from runner.rewriting.resolved import is_loss


class Membership(NamedTuple):
    """A module's place in one model."""

    model: "ref[nn.Module]"
    part: str
    name: str


class Models:
    def __init__(self) -> None:
        self._memberships: WeakKeyDictionary[nn.Module, list[Membership]] = WeakKeyDictionary()
        self._outlines: set[tuple[object, ...]] = set()
        self._numbers = itertools.count()

    def is_model(self, module: nn.Module) -> bool:
        """Or a part of one that has been called."""
        # Lightning's DDP runs a whole step, with its metrics, as the module's forward.
        is_a_step = "forward" in vars(module) and hasattr(module, "training_step")
        if is_a_step or is_wrapper(module) or isinstance(module, ParametrizationList):
            return False
        if has_weights(module) or is_replica(module):
            return True
        if module in self._memberships:
            return not computes_a_score(module)
        # A model that is quantized by hand keeps its weights as buffers.
        return _outline(module) in self._outlines and any(True for _ in module.buffers())

    def find(self, module: nn.Module) -> tuple[nn.Module, str, str] | None:
        """The latest model with this module in it, its name there, and the name of the two."""
        for model, part, name in reversed(self._memberships.get(module, ())):
            if (alive := model()) is not None:
                return alive, part, name
        return None

    def add(self, kind: type, parts: list[tuple[str, nn.Module]], swapped: nn.Module) -> None:
        """The class and the parts that a model had before its swaps, and the model now."""
        self._outlines.add(_outline(swapped))
        whole = f"{next(self._numbers)} {kind.__name__}"
        for path, module in (*parts, *swapped.named_modules()):
            part = name_as_written(path)
            alive = [one for one in self._memberships.get(module, ()) if one.model() is not None]
            own = Membership(ref(swapped), part, f"{whole}.{part}" if part else whole)
            self._memberships[module] = [*alive, own]


def has_weights(module: nn.Module) -> bool:
    """A quantized or frozen model has them, though not as parameters."""
    return any(own_weights(part) or _hides_weights(part) for part in module.modules())


def computes_a_score(module: nn.Module) -> bool:
    return is_loss(type(module)) or (hasattr(module, "update") and hasattr(module, "compute"))


def is_calibrating(model: nn.Module) -> bool:
    """It has been prepared for torch's static quantization, and not yet converted."""
    observes = False
    for name, module in model.named_modules():
        package = type(module).__module__
        if package.endswith(".fake_quantize"):
            return False
        observes |= package.endswith(".observer") and "activation_post_process" in name
    return observes


def is_quantized(module: nn.Module) -> bool:
    package = type(module).__module__
    return package.startswith("torch.ao.nn.") and ".quantized." in package


def _hides_weights(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):  # freezing drops `training` and the parameters
        return not hasattr(module, "training")
    return is_quantized(module)


def _outline(module: nn.Module) -> tuple[object, ...]:
    return type(module), *children(module).keys()
