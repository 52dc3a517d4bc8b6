"""What a machine offers to a Python, and which device a worker gets.

`survey` may run in the user's Python, and nothing else here imports torch.
"""

import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

from runner.analysis.errors import InputError
from runner.cache.fingerprints import fingerprint

_CHANGE_KERNELS = (
    "ATEN_CPU_CAPABILITY", "DNNL_DEFAULT_FPMATH_MODE", "DNNL_MAX_CPU_ISA", "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS", "NVIDIA_TF32_OVERRIDE", "ONEDNN_DEFAULT_FPMATH_MODE",
    "ONEDNN_MAX_CPU_ISA", "PYTORCH_JIT", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
)  # fmt: skip


@dataclass(frozen=True)
class Gpu:
    id: str
    """Its name in CUDA_VISIBLE_DEVICES."""
    kind: str


@dataclass(frozen=True)
class Placement:
    environment: dict[str, str]
    """The machine's part of a cache key. Devices of one kind run the same kernels."""
    gpu: str | None = None
    """A run's CUDA_VISIBLE_DEVICES."""
    gpus: int = 0
    """How many such values the workers take in turn."""
    note: str | None = None


@dataclass(frozen=True)
class Machine:
    versions: dict[str, str]
    cpu: str
    gpus: tuple[Gpu, ...]

    def place(self, device: str, worker: int, kind: str | None = None, count: int = 1) -> Placement:
        """Workers take in turn the GPUs of one kind: `kind` if there are any, else the first's.

        Each takes `count` of them, or with 0 all.
        """
        if device == "cpu" or (device == "auto" and not self.gpus):
            return Placement(self.versions | {"device": self.cpu})
        index = device.partition(":")[2]
        if int(index or 0) >= len(self.gpus):
            raise InputError(
                f"device={device}, but torch {self.versions['torch']} sees {len(self.gpus)} CUDA "
                "devices. Use device=cpu, or a machine and a build of torch with a GPU."
            )
        offered = [self.gpus[int(index)]] if index else self.gpus
        kind = kind if any(gpu.kind == kind for gpu in offered) else offered[0].kind
        alike, note = [gpu for gpu in offered if gpu.kind == kind], None
        if idle := [f"{gpu.id}: {gpu.kind}" for gpu in offered if gpu not in alike]:
            note = (
                f"GPUs of another kind round differently, and stay idle ({'; '.join(idle)}). To "
                "use those instead, set CUDA_VISIBLE_DEVICES."
            )
        count = count or len(alike)
        if count > len(alike):
            raise InputError(
                f"A run needs {count} GPUs, but device={device} offers {len(alike)}. Set task.gpus "
                "to the number that a run uses, or use device=cpu."
            )
        groups = len(alike) // count
        own = alike[worker % groups * count :][:count]
        several = {"GPUs a run": str(count)} if count > 1 else {}
        environment = self.versions | {"device": own[0].kind} | several
        return Placement(environment, ",".join(gpu.id for gpu in own), groups, note)


def survey(our_prefix: str) -> Machine:
    """For a process that then ends, so that nothing keeps CUDA open."""
    import numpy as np
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = tuple(
        Gpu(
            named.split(",")[index].strip() if named else str(index),
            f"cuda ({torch.cuda.get_device_name(index)}, cuDNN {torch.backends.cudnn.version()})",
        )
        for index in range(count)
    )
    versions = {
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": ".".join(platform.python_version_tuple()[:2]),
        **{f"${name}": os.environ[name] for name in _CHANGE_KERNELS if name in os.environ},
    }
    if os.path.realpath(sys.prefix) != our_prefix:  # its other packages may differ too
        folders = [p for p in sys.path if p.endswith("-packages") and any(Path(p).glob("*-info"))]
        versions["the Python environment"] = fingerprint(folders)
    cpu = f"cpu ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    return Machine(versions, cpu, gpus)
