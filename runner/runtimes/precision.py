"""A model in float16 or bfloat16. The code around it goes on in float32."""

from typing import Any

import torch
from torch import Tensor, nn

from runner.analysis.errors import InputError
from runner.analysis.tensors.values import dtype_name
from runner.analysis.tensors.walking import map_tensors, tensors_in
from runner.runtimes.interface import Forward, Runtime


class _LowerPrecision(Runtime):
    shows_layers = True

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self._is_first = dtype, True

    def prepare(self, model: nn.Module) -> None:
        dtypes = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
        if self._is_first and dtypes == {self.dtype}:
            raise InputError(
                f"The model's weights are {dtype_name(self.dtype)} already, so this would change "
                "nothing. Load it in float32."
            )
        self._is_first = False

    def _widened(self, output: Any) -> Any:
        return map_tensors(lambda x: x.float() if x.dtype == self.dtype else x, output)


class Autocast(_LowerPrecision):
    def __call__(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        device = next((x.device.type for x in (*model.parameters(), *tensors_in(args))), "cpu")
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == self.dtype:
            raise InputError(
                f"The code asks for autocast to {dtype_name(self.dtype)} already, so this would "
                "change nothing."
            )
        with torch.autocast(device, self.dtype):
            return self._widened(forward(*args, **kwargs))


class Cast(_LowerPrecision):
    """As `model.half()` does: weights, buffers and inputs."""

    def prepare(self, model: nn.Module) -> None:
        super().prepare(model)
        with torch.inference_mode(False):
            model.to(self.dtype)

    def __call__(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        def narrowed(x: Tensor) -> Tensor:
            return x.to(self.dtype) if x.is_floating_point() else x

        args, kwargs = map_tensors(narrowed, (args, kwargs))
        return self._widened(forward(*args, **kwargs))
