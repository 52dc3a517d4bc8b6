"""Working out, where a run will happen, all that could change its score."""

import os
import platform
from pathlib import Path

import numpy as np
import torch

from runner.config.schema import Arm, LoopArm
from runner.external.inputs import inputs_fingerprint
from runner.record.files import fingerprint
from runner.record.reads import quick_fingerprint
from runner.record.results import Identity
from runner.training.device import device_kind
from runner.worker import code

# Files count by their content and not their place, and a device by its kind.
_NOT_IN_THE_KEY = (
    "device", "timeout", "variant.description", "task.direction", "data.root", "weights",
)  # fmt: skip
_CHANGE_KERNELS = (
    "ATEN_CPU_CAPABILITY", "DNNL_DEFAULT_FPMATH_MODE", "DNNL_MAX_CPU_ISA", "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS", "NVIDIA_TF32_OVERRIDE", "ONEDNN_DEFAULT_FPMATH_MODE",
    "ONEDNN_MAX_CPU_ISA", "PYTORCH_JIT", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
)  # fmt: skip


def identify(arm: Arm, device: torch.device, data: dict[str, str], results: Path) -> Identity:
    """`data` is the fingerprint of the built-in loop's data."""
    settings = {key: text for key, text in arm.flat().items() if key not in _NOT_IN_THE_KEY}
    environment = {
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": ".".join(platform.python_version_tuple()[:2]),
        "device": device_kind(device),
        **{f"${name}": os.environ[name] for name in _CHANGE_KERNELS if name in os.environ},
        **data,
        **_code(arm),
    }
    if hidden := [settings[key] for key in sorted(arm.masked) if key in settings]:
        environment["hidden settings"] = fingerprint(hidden)
    if isinstance(arm, LoopArm) and arm.users_model:
        for key, text in settings.items():
            if key.startswith("model.") and os.path.isfile(text):  # it may be read by native code
                environment[f"the file of {key}"] = inputs_fingerprint(text, results)
    if arm.task.inputs:
        environment["the files of task.inputs"] = inputs_fingerprint(arm.task.inputs, results)
    if isinstance(arm, LoopArm) and arm.weights:
        environment["the weights file"] = str(quick_fingerprint(arm.weights))
    return Identity(
        task=arm.task.name,
        variant=arm.variant.name,
        config={key: arm.masked.get(key, text) for key, text in settings.items()},
        environment=environment,
    )


def _code(arm: Arm) -> dict[str, str]:
    unused = () if arm.variant.rewrites or arm.users_code else ("models/rewrites/",)
    now = code.on_disk()
    return {
        # A process that loaded other code than the disk holds must match no stored result.
        f"runner/{name}": content
        if content == code.LOADED.get(name)
        else fingerprint(os.urandom(8))
        for name, content in now.items()
        if not name.startswith(unused)
    }
