"""Leaving torch's transformer layers their fused kernels, which any function mode turns off.

In evaluation those round otherwise, and give zeros for padding. So the baseline must keep them, and
so must a variant whose rewrites act elsewhere. One whose rewrites act inside still gives the zeros.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.analysis.numerics.state import random_state_kept
from runner.analysis.tensors.torch_internals import (
    has_script_hooks,
    is_making_a_graph,
    modes_off,
    without_modes,
)
from runner.instrument.op_watcher import WatchingMode
from runner.rewriting.swaps import Swaps

FUSED = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


class _FirstLayerReachedError(Exception):
    """Ends a trial call of an encoder, and tells whether it had left out the padding."""


class _Thread(threading.local):
    is_trying = False
    padding: Tensor | None = None
    """Where the running encoder would give zeros."""


class FusedLayers:
    def __init__(self, swaps: Swaps) -> None:
        self._swaps, self._thread = swaps, _Thread()
        self._is_reached: WeakKeyDictionary[nn.Module, dict[bool, bool]] = WeakKeyDictionary()
        """Whether a rewrite fires in it: with gradients, and without."""

    def call(self, native: Any, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        thread, compute = self._thread, partial(native, layer, *args, **kwargs)
        if thread.is_trying:
            raise _FirstLayerReachedError(args[0].is_nested)
        outer = thread.padding
        try:
            if layer.training:
                output = compute()
            elif self._swaps.all and self._fires_in(layer, compute):
                if type(layer) is nn.TransformerEncoder:
                    thread.padding = self._padding_left_out(layer, args, kwargs)
                with WatchingMode():  # module swaps have no mode of their own
                    output = compute()
            else:
                with without_modes((WatchingMode, Swaps) if self._swaps.all else WatchingMode):
                    output = compute()
        finally:
            thread.padding = outer
        if outer is not None and isinstance(layer, nn.TransformerEncoderLayer):
            with modes_off():
                return output.masked_fill(outer.bool().unsqueeze(-1), 0)
        return output

    def _padding_left_out(self, encoder: nn.TransformerEncoder, args: Any, kwargs: Any) -> Any:
        """Its mask, if the encoder would skip the padding with the same change in the source."""
        first = encoder.layers[0]
        if is_making_a_graph() or not isinstance(first, nn.TransformerEncoderLayer):
            return None
        if self._changes_activation(first):  # torch fuses only its own ReLU and GELU
            return None
        self._thread.is_trying = True
        try:
            with without_modes((WatchingMode, Swaps)):
                encoder.forward(*args, **kwargs)
        except _FirstLayerReachedError as reached:
            mask = args[2] if len(args) > 2 else kwargs.get("src_key_padding_mask")
            return mask if reached.args[0] else None
        finally:
            self._thread.is_trying = False

    def _changes_activation(self, layer: nn.TransformerEncoderLayer) -> bool:
        activation: Any = layer.activation
        place: nn.Module = layer
        if isinstance(activation, nn.Module):
            if not isinstance(activation, nn.ReLU | nn.GELU):
                return True
            place, activation = activation, F.relu if isinstance(activation, nn.ReLU) else F.gelu
        swaps = self._swaps.by_function.get(activation, ())
        return any(swap.covers([self._swaps.place_of(place)]) for swap in swaps)

    def _fires_in(self, layer: nn.Module, compute: Callable[[], Any]) -> bool:
        known, gradients = self._is_reached.setdefault(layer, {}), torch.is_grad_enabled()
        if gradients not in known:
            # A trial call would reach a hook twice. A subclass may do anything.
            if is_making_a_graph() or has_script_hooks(layer) or type(layer) not in FUSED:
                return True
            counts = [swap.fired.copy() for swap in self._swaps.all]
            with random_state_kept(), WatchingMode():
                compute()
            known[gradients] = counts != [swap.fired for swap in self._swaps.all]
            for swap, before in zip(self._swaps.all, counts, strict=True):
                swap.fired = before
        return known[gradients]
