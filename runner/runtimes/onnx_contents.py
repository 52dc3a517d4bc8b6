"""What an ONNX file holds and says of itself. Imports no torch."""

import ast
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.analysis.errors import InputError

PACKAGES = "onnx onnxruntime onnxscript"
SCOPES = "pkg.torch.onnx.name_scopes"
"""The key under which torch's exporter gives a node's modules."""
_FLOAT16 = 10


def files_of(path: str) -> list[str]:
    """The model, and the files of its larger weights. Runtimes read them from native code."""
    entries = (entry for tensor in _tensors(_read(path)) for entry in tensor.external_data)
    names = sorted({entry.value for entry in entries if entry.key == "location"})
    return [path, *(os.path.join(os.path.dirname(path), name) for name in names)]


def has_float16(path: Path | str) -> bool:
    model = _read(path)
    types = [tensor.data_type for tensor in _tensors(model)]
    types += [one.type.tensor_type.elem_type for one in model.graph.input]
    nodes = (node for body in (model.graph, *model.functions) for node in nodes_in(body))
    types += [one.i for node in nodes for one in node.attribute if one.name == "to"]
    return _FLOAT16 in types


def is_ours(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return b"\x12\x09seedtrial" in file.read(32)  # its producer_name
    return False


def nodes_in(graph: Any) -> Iterator[Any]:
    """With those of its loops and branches."""
    for node in graph.node:
        yield node
        for one in node.attribute:
            yield from nodes_in(one.g)


def module_in(scopes: str) -> str:
    """The innermost of a node's `SCOPES`, whose last entry is the node itself."""
    with suppress(ValueError, SyntaxError, IndexError, TypeError):
        return str(ast.literal_eval(scopes)[-2]).partition("@")[0]
    return ""


def _read(path: Path | str) -> Any:
    try:
        import onnx
    except ImportError:
        raise InputError("ONNX needs onnx: pip install 'seedtrial[onnx]'") from None
    try:
        return onnx.load(path, "protobuf", load_external_data=False)
    except Exception as error:
        raise InputError(f"variant.file={path} cannot be read as ONNX: {error}") from None


def _tensors(model: Any) -> Iterator[Any]:
    from onnx.external_data_helper import _get_all_tensors

    return iter(_get_all_tensors(model))
