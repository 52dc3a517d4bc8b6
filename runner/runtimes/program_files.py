"""An exported program as a `.pt2` file, with the ops of the modules that it keeps whole."""

import base64
import functools
import json
import os
import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from runner.analysis.errors import InputError
from runner.analysis.tensors.walking import leaves, tensors_by_name
from runner.models.rewrites import l2norm, whole  # noqa: F401  (l2norm defines an op)
from runner.runtimes.interface import Engine, Tensors

EXTRA, FORMAT = "seedtrial.json", 1


def save_program(program: ExportedProgram, path: Path) -> None:
    used = {
        str(node.target).split(".")[1]
        for node in program.graph.nodes
        if str(node.target).startswith(whole.DOMAIN)
    }
    ops = [
        vars(op) | {"module": base64.b64encode(pickle.dumps(op.module())).decode()}
        for name, op in whole.defined.items()
        if name in used
    ]
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it has this machine's paths
    torch.export.save(
        program, path, extra_files={EXTRA: json.dumps({"format": FORMAT, "ops": ops})}
    )


def load_program(path: str | os.PathLike[str]) -> ExportedProgram:
    """`torch.export.load`, after defining the ops of any modules that `port` kept whole.

    To run such an op, its module's class must be importable. Like torch's own, it trusts the file.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            ours = [archive.read(name) for name in archive.namelist() if name.endswith(f"/{EXTRA}")]
    except (OSError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read as an exported program: {error}") from None
    for stored in map(json.loads, ours):
        if stored["format"] > FORMAT:
            raise InputError(f"{path} has format {stored['format']}. Upgrade seedtrial to read it.")
        for op in stored["ops"]:
            module = functools.partial(_unpickled, op["module"])
            whole.WholeOp(
                op["name"], op["schema"], op["inputs"], tuple(op["weights"]), module
            ).define()
    return torch.export.load(path)


class ProgramEngine(Engine):
    title = "PyTorch"

    def __init__(self, path: str) -> None:
        program, self.name = load_program(path), Path(path).name
        self._module, spec = program.module(), program.call_spec.in_spec
        args, kwargs = spec.unflatten([0] * spec.num_leaves)
        self._positional, self._keywords = len(leaves(args)), list(kwargs)
        given = [n for n in program.graph.nodes if n.name in program.graph_signature.user_inputs]
        names = [*(node.name for node in given[: self._positional]), *self._keywords]
        shapes = (getattr(node.meta["val"], "shape", ()) for node in given)
        self.inputs = {
            name: [size if isinstance(size, int) else None for size in shape]
            for name, shape in zip(names, shapes, strict=False)
        }
        self.has_input_names = not self._positional
        weights = (*self._module.parameters(), *self._module.buffers())
        self._device = next((weight.device for weight in weights), torch.device("cpu"))

    def compute(self, inputs: Tensors) -> Sequence[Any]:
        given = [x.to(self._device) for x in inputs.values()]
        named = dict(zip(self._keywords, given[self._positional :], strict=True))
        outputs = tensors_by_name(self._module(*given[: self._positional], **named), "output")
        self.outputs = list(outputs)
        return list(outputs.values())


@functools.cache
def _unpickled(text: str) -> nn.Module:
    module: nn.Module = pickle.loads(base64.b64decode(text))
    return module
