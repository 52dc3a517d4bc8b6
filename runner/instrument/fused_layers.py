"""Leaving torch's transformer layers their fused kernels, which any function mode turns off.

In evaluation those round otherwise, and give zeros for padding. So the baseline must keep them, and
so must a variant whose rewrites act elsewhere.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from runner.analysis.numerics.state import random_state_kept
from runner.analysis.tensors.torch_internals import (
    has_script_hooks,
    is_making_a_graph,
    without_modes,
)
from runner.instrument.op_watcher import WatchingMode
from runner.rewriting.swaps import Swaps

FUSED = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


class FusedLayers:
    def __init__(self, swaps: Swaps) -> None:
        self._swaps = swaps
        self._is_reached: WeakKeyDictionary[nn.Module, dict[bool, bool]] = WeakKeyDictionary()
        """Whether a rewrite fires in it: with gradients, and without."""

    def call(self, layer: nn.Module, compute: Callable[[], Any]) -> Any:
        if layer.training or (self._swaps.all and self._fires_in(layer, compute)):
            return compute()
        with without_modes((WatchingMode, Swaps) if self._swaps.all else WatchingMode):
            return compute()

    def _fires_in(self, layer: nn.Module, compute: Callable[[], Any]) -> bool:
        known, gradients = self._is_reached.setdefault(layer, {}), torch.is_grad_enabled()
        if gradients not in known:
            # A trial call would reach a hook twice. A subclass may do anything.
            if is_making_a_graph() or has_script_hooks(layer) or type(layer) not in FUSED:
                return True
            counts = [swap.fired.copy() for swap in self._swaps.all]
            with random_state_kept():
                compute()
            known[gradients] = counts != [swap.fired for swap in self._swaps.all]
            for swap, before in zip(self._swaps.all, counts, strict=True):
                swap.fired = before
        return known[gradients]
