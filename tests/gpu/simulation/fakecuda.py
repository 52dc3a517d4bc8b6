"""A simulated GPU, on which torch's own CUDA build computes real values.

`runtime.c` stands for CUDA's runtime, and `fakecuda_kernels.py` for its kernels. A .pth file
imports this module, which waits for torch. There is no NCCL, cuDNN, Triton or TF32, no noise from
atomic sums, and no meaning in timings.
"""

import ctypes
import importlib
import importlib.machinery
import os
import sys

is_active = "libcuda.so.1" in os.environ.get("LD_PRELOAD", "")
syncs = 0
"""How often the host would have waited for the device."""
captured = []
"""The names of the kernels that went into CUDA graphs."""


def is_open():
    """Whether this process has begun to use CUDA, after which its forks cannot."""
    return bool(ctypes.CDLL("libcuda.so.1").fake_is_open())


class _KernelsAfterTorch:
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_with_kernels(module):
            load(module)
            importlib.import_module("fakecuda_kernels").install()

        spec.loader.exec_module = load_with_kernels
        return spec


if is_active:
    sys.meta_path.insert(0, _KernelsAfterTorch())
