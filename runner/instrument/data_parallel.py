"""`DataParallel` on several GPUs, which never calls the model itself, but a replica on each."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from runner.instrument.op_watcher import Listener
from runner.patches import Undo, patch

if TYPE_CHECKING:
    from runner.instrument.tap import Tap


class SplitCalls:
    """Observers hear one call of the model, with the whole batch, and the first replica's ops."""

    def __init__(self, tap: "Tap") -> None:
        self._tap, self._spec = tap, tap.spec
        self._listeners: WeakKeyDictionary[nn.Module, list[Listener]] = WeakKeyDictionary()

    def install(self) -> list[Undo]:
        return [
            patch("torch.nn:DataParallel.forward", self._forward),
            patch("torch.nn.parallel:data_parallel", self._data_parallel),
            patch("torch.nn.parallel:replicate", self._replicate),
        ]

    def call_replica(self, native: Any, replica: nn.Module, args: Any, kwargs: Any) -> Any:
        ops = self._tap.ops
        lent = [one for one in self._listeners.get(replica, ()) if one not in ops.listeners]
        for listener in lent:
            ops.listen(listener)
        try:
            return self._tap.swapper.call_unobserved(native, replica, args, kwargs)
        finally:
            for listener in lent:
                ops.listen(listener, on=False)

    def _forward(self, native: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        devices = wrapper.device_ids

        def on(chosen: list[Any]) -> Any:
            wrapper.device_ids = chosen
            try:
                return native(wrapper, *args, **kwargs)
            finally:
                wrapper.device_ids = devices

        return self._call(on, devices, wrapper.module, args, kwargs)

    def _data_parallel(
        self,
        native: Any,
        /,
        module: nn.Module,
        inputs: Any,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
        module_kwargs: Any = None,
    ) -> Any:
        def on(chosen: list[Any]) -> Any:
            return native(module, inputs, chosen, output_device, dim, module_kwargs)

        devices = range(torch.cuda.device_count()) if device_ids is None else device_ids
        args = inputs if isinstance(inputs, tuple) else (inputs,)
        return self._call(on, list(devices), module, args, module_kwargs or {})

    def _call(
        self, on: Callable[[list[Any]], Any], devices: Any, model: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        spec = self._spec
        if len(devices) < 2:
            return on(devices)
        if not (spec.sampling or spec.shadow or spec.runtime):
            return self._tap.call_split(model, partial(on, devices), args, kwargs)
        if spec.runtime and model.training:  # a BatchNorm would see other batches than the baseline
            spec.refuse(
                "Another runtime cannot train a model that DataParallel splits over several GPUs. "
                "Set task.gpus=1."
            )
        self._tap.note("one_gpu")
        return on(devices[:1])

    def _replicate(self, native: Any, /, network: nn.Module, *args: Any, **kwargs: Any) -> Any:
        replicas = self._tap.swapper.replicate(native, network, *args, **kwargs)
        self._listeners.update(dict.fromkeys(replicas[:1], self._tap.ops.listeners))
        return replicas
