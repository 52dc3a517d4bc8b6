"""The files that an ONNX model consists of. ONNX Runtime reads them from native code."""

import os

from runner.analysis.errors import InputError


def onnx_files(path: str) -> list[str]:
    """The model, and the files that hold its larger weights."""
    if not os.path.isfile(path):
        raise InputError(f"variant.file={path} is not a file.")
    try:
        import onnx
        from onnx.external_data_helper import _get_all_tensors
    except ImportError:
        raise InputError("ONNX needs onnx: pip install 'seedtrial[onnx]'") from None
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except Exception as error:
        raise InputError(f"variant.file={path} cannot be read as ONNX: {error}") from None
    entries = (entry for tensor in _get_all_tensors(model) for entry in tensor.external_data)
    names = sorted({entry.value for entry in entries if entry.key == "location"})
    return [path, *(os.path.join(os.path.dirname(path), name) for name in names)]
