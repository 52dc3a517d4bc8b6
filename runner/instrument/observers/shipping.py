"""Warning that a model which a run saves or exports does not take a function swap with it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from runner.instrument.patching import wrap
from runner.rewriting.swaps import Swaps


def warn_of_saved_models(swaps: Swaps, warn: Callable[[str], None]) -> None:
    def saving(name: str, native: Any, /, *args: Any, **kwargs: Any) -> Any:
        saved = args[0] if args else list(kwargs.values())
        functions = [swap.rewrite for swap in swaps.all if not (swap.is_module or swap.is_loss)]
        if functions and any(isinstance(leaf, nn.Module) for leaf in tree_leaves(saved)):
            warn(
                f"The code writes its model with {name}, but the rewrite {functions[0]} is not "
                "part of the module, so the saved or exported file may hold the original op. For "
                "the model that was tested, use runner.apply(model, variant) or seedtrial port."
            )
        return native(*args, **kwargs)

    wrap(torch, "save", partial(saving, "torch.save"))
    wrap(torch.onnx, "export", partial(saving, "torch.onnx.export"))
    wrap(torch.export, "export", partial(saving, "torch.export"))
