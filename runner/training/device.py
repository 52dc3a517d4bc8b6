"""Choosing the device, and setting torch up so that nothing alters the op under test."""

import ctypes
import os
import platform

import torch

from runner.analysis.errors import InputError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def choose_device(wanted: str, slot: int = 0) -> torch.device:
    """The device for the worker in `slot`: workers take the visible GPUs in turn."""
    count = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    if wanted == "cpu" or (wanted == "auto" and not count):
        return torch.device("cpu")
    index = int(wanted.partition(":")[2] or slot % max(count, 1))
    if index >= count:
        raise InputError(
            f"device={wanted}, but torch {torch.__version__} sees {count} CUDA devices. Use "
            "device=cpu, or a machine and a build of torch with a GPU."
        )
    return torch.device("cuda", index)


def device_kind(device: torch.device) -> str:
    """Devices of one kind run the same kernels, and so round alike."""
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        return f"cuda ({name}, cuDNN {torch.backends.cudnn.version()})"
    return f"cpu ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"


def configure(*, threads: int, tf32: bool = False, deterministic: bool = False) -> None:
    """Set all of torch's global switches, whatever an earlier run left in them."""
    torch.set_num_threads(threads)
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)
    # The older switches: torch.export and many scripts read them, which raises after the newer.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True
    # Off by default, since on CUDA it replaces bilinear resizing by other ops.
    # The first call of the switch takes seconds.
    if deterministic != torch.are_deterministic_algorithms_enabled():
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(deterministic)


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the system, and each step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
