"""Turning the failure of an exporter or a runtime into its cause, its module and a remedy."""

import logging
import re
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.export import ExportedProgram

from runner.analysis.errors import InputError, listed, one_line
from runner.analysis.numerics.difference import ROOT
from runner.analysis.tensors.torch_internals import require_torch
from runner.runtimes.lowering import calls_in

_LACKS = re.compile(
    r"unsupported|no conversion rule|not in core|no onnx function|translating", re.I
)
_BY_VALUES = (
    "Its control flow or a shape depends on a tensor's values. Write that with torch.where or "
    "torch.cond, or move it out of the model."
)
_OUTSIDE_TORCH = "It computes outside torch, as with NumPy. Write that in torch, or move it out."
_OTHERWISE = (
    "Replace that code with --swap, or export the model yourself and name the file with "
    "variant.file."
)


@contextmanager
def exporting(
    refusal: str = "The model cannot be exported", model: nn.Module | None = None
) -> Iterator[None]:
    """Quiets the exporters, and turns their failure into an `InputError` with its first cause."""
    require_torch("2.6", "Exporting a model")
    for name in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except InputError:
        raise
    except Exception as error:
        causes = list(_causes(error))
        text = str(causes[-1])
        remedy = _BY_VALUES if "data-dependent" in text else _OTHERWISE
        remedy = _OUTSIDE_TORCH if re.search(r"numpy|data pointer", text) else remedy
        where = _running(model, causes) if model is not None else ""
        raise InputError(f"{refusal}{where} ({one_line(causes[-1])}). {remedy}") from error


@contextmanager
def converting(runtime: str, program: ExportedProgram) -> Iterator[None]:
    """As `exporting`, for a runtime that may lack some of the program's ops."""
    try:
        with exporting(f"{runtime} cannot convert the model"):
            yield
    except InputError as error:
        lines = (line for cause in _causes(error) for line in str(cause).splitlines())
        said = " ".join(line for line in lines if _LACKS.search(line))
        named = {
            "".join(groups)
            for groups in re.findall(r"(?:aten[.:]+|prims\.(?:bessel_)?)(\w+)|'(\w+)\.\w", said)
        }
        if not (places := _places_of(named, program)):
            raise
        lacking = "; ".join(f"{op} in {listed(list(own), 3)}" for op, own in places.items())
        raise InputError(
            f"{runtime} lacks {lacking}. To have it replaced, write a file target.yaml with\n"
            f"  unsupported: [{', '.join(places)}]\n"
            "and give your command to seedtrial port --target target.yaml, with a --swap of your "
            "own for any op that its catalogue lacks."
        ) from None


@contextmanager
def loading(runtime: str, path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).split())[-400:]
        raise InputError(f"{runtime} cannot load {path}: {reason}") from None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _running(model: nn.Module, causes: list[BaseException]) -> str:
    """The innermost module that was running, with the line of its code."""
    names, found = {id(module): name or ROOT for name, module in model.named_modules()}, ""
    for frame, line in (one for cause in causes for one in traceback.walk_tb(cause.__traceback__)):
        file = frame.f_code.co_filename
        if id(own := frame.f_locals.get("self")) in names and "torch/nn/modules/module" not in file:
            found = (
                f" at {names[id(own)]}, a {type(own).__name__}, in {file.rpartition('/')[2]}:{line}"
            )
    return found


def _places_of(named: set[str], program: ExportedProgram) -> dict[str, dict[str, None]]:
    """The modules of each op, as it is written, that a runtime's message names in some form."""
    found: dict[str, dict[str, None]] = {}
    with exporting():
        calls = calls_in(program, "model") if named else []
    for call in calls:
        if named & {name := call.op.split(".")[1], name.removeprefix("special_")}:
            found.setdefault(call.source.split(".")[1], {})[call.place] = None
    return found
