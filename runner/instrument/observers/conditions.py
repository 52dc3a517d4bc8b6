"""The conditions that a process ran under: its precision, its memory, and what watching cost."""

import os
import re
import resource
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from runner.analysis.tensors.gpus import allows_tf32, gpus_in_use
from runner.analysis.tensors.torch_internals import is_making_a_graph, modes_off, without_modes
from runner.analysis.tensors.walking import tensors_in
from runner.instrument.events import Call, Observer
from runner.rewriting.swaps import Swaps

_CALLS_CHECKED = 64
_TF32_OPS = {
    "conv": re.compile(r"conv(_transpose)?\dd|convolution"),
    "rnn": re.compile(r"lstm|gru|rnn_\w+"),
    "matmul": re.compile(r"(bi)?linear|r?matmul|\w*mm|einsum|tensordot|\w+_attention\w*"),
}
_FIRST_GPUS_WITH_TF32 = 8


class Conditions(Observer):
    """It notes the precisions that round more coarsely than many a rewrite differs."""

    def before_call(self, call: Call) -> None:
        if self.tap.calls > _CALLS_CHECKED:
            return
        if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
            self.tap.note("mixed_precision")
        may_listen = not (self.spec.runtime or self.tap.is_compiling or is_making_a_graph())
        is_off = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0" if gpus_in_use() else True
        self.tap.ops.listen(self._look_for_tf32, on=may_listen and not is_off)

    def after_call(self, call: Call, outputs: Sequence[Tensor]) -> None:
        if self.tap.calls <= _CALLS_CHECKED:
            self.tap.ops.listen(self._look_for_tf32, on=False)

    def _look_for_tf32(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = getattr(function, "__name__", "").strip("_")
        if any(ops.fullmatch(name) and allows_tf32(kind) for kind, ops in _TF32_OPS.items()):
            with modes_off():
                gpus = {
                    x.device for x in tensors_in(result) if x.is_cuda and x.dtype == torch.float32
                }
            if any(
                torch.cuda.get_device_capability(gpu)[0] >= _FIRST_GPUS_WITH_TF32 for gpu in gpus
            ):
                self.tap.note("tf32")

    def report(self, *, ended: bool) -> dict[str, Any]:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        ops = self.tap.swaps.ops
        dispatching = ops * _seconds_to_dispatch() if ended and ops else 0
        usage = {
            "peak_bytes": peak * (1 if sys.platform == "darwin" else 1024),
            "peak_gpu_bytes": sum(map(torch.cuda.max_memory_allocated, gpus)),
            "overhead_seconds": self.tap.own_seconds + dispatching,
        }
        return {"usage": usage, "torch": str(torch.__version__)}


def _seconds_to_dispatch() -> float:
    """What it costs to pass one op through `Swaps`, measured here."""
    tensor, times = torch.zeros(1), []
    for mode in (nullcontext(), Swaps(())):
        with without_modes(), mode:
            began = time.perf_counter()
            for _ in range(100):
                tensor.neg()
            times.append(time.perf_counter() - began)
    return max(times[1] - times[0], 0) / 100
