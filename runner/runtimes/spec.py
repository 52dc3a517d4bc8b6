"""A variant's runtime, as the user's processes are told it. Needs only the standard library."""

from dataclasses import dataclass

IN_TORCH = ("torch_compile", "float16", "bfloat16", "autocast_float16", "autocast_bfloat16")
TAKE_FILES = ("onnxruntime", "int8", "openvino", "executorch", "tvm", "exported")


@dataclass(frozen=True)
class RuntimeSpec:
    runtime: str
    """One of those above, or the dotted name of the user's function."""
    file: str | None = None
    optimize: bool = True
    has_float16: bool = False
    """Of an ONNX `file`."""
    keep_float: tuple[str, ...] = ()
    per_channel: bool = True
    calibration: str | None = None
    """The command whose batches calibrate int8, if not the arm's own."""
    calibration_file: str | None = None
    """Those batches."""
