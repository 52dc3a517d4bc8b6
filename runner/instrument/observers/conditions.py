"""The conditions that a process ran under: its precision, its memory, and what watching cost."""

import os
import resource
import sys
import time
from contextlib import nullcontext
from typing import Any

import torch

from runner.analysis.tensors.torch_internals import without_modes
from runner.instrument.events import Call, Observer
from runner.rewriting.swaps import Swaps

_CALLS_CHECKED = 64


class Conditions(Observer):
    def before_call(self, call: Call) -> None:
        """These round more coarsely than many a rewrite differs."""
        if self.tap.calls > _CALLS_CHECKED:
            return
        if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
            self.tap.note("mixed_precision")
        backends: Any = torch.backends
        convolutions = torch.cuda.is_initialized() and backends.cudnn.conv.fp32_precision == "tf32"
        tf32 = convolutions or backends.cuda.matmul.fp32_precision == "tf32"
        if tf32 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0":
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
        return {"usage": usage}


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
