"""A file of the user's, ONNX or `.pt2`, in the model's place."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from runner.analysis.errors import InputError, one_line
from runner.analysis.tensors.walking import leaves, tensors_by_name
from runner.runtimes.exporting import Form, inputs_by_name
from runner.runtimes.interface import Forward, Runtime
from runner.runtimes.onnx_runtime import Session


class _OwnFile(Runtime):
    """Inputs and outputs are matched by name, or else in order."""

    def __init__(self, path: str) -> None:
        self.path, self.name = path, Path(path).name
        self._model: tuple[nn.Module, Form] | None = None

    @abstractmethod
    def run(self, inputs: Mapping[str, Tensor], *, by_keyword: bool) -> dict[str, Tensor]: ...

    def __call__(self, model: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        inputs = inputs_by_name(model, args, kwargs)
        if self._model is None:
            self._model = model, Form.returned_by(forward, args, kwargs)
        own, returned = self._model
        if model is not own:
            raise InputError(
                f"The code calls both {type(own).__name__} and {type(model).__name__}, and one "
                "file cannot stand for two models. Call them from the forward of one module."
            )
        outputs = self.run(inputs, by_keyword=bool(kwargs))
        wanted = tensors_by_name(returned.empty, "output")
        if not outputs.keys() <= wanted.keys():
            names = [name for name, x in wanted.items() if x.ndim]  # a loss is seldom exported
            names = list(wanted) if len(outputs) > len(names) else names
            outputs = dict(zip(names, outputs.values(), strict=False))
        return returned.filled([outputs.get(name) for name in wanted])

    def matched(
        self, wanted: list[str], inputs: Mapping[str, Tensor], *, by_keyword: bool
    ) -> dict[str, Tensor]:
        if set(wanted) <= inputs.keys():
            return {name: inputs[name] for name in wanted}
        if len(wanted) != len(inputs) or (by_keyword and len(wanted) > 1):
            raise InputError(
                f"{self.name} has the inputs {', '.join(wanted)}, but the model is given "
                f"{', '.join(inputs)}. Export it with those names."
            )
        return dict(zip(wanted, inputs.values(), strict=True))


class OwnOnnxFile(_OwnFile):
    def __init__(self, path: str, *, optimize: bool) -> None:
        super().__init__(path)
        self._session = Session(path, self.name, optimize=optimize)

    def run(self, inputs: Mapping[str, Tensor], *, by_keyword: bool) -> dict[str, Tensor]:
        inputs = self.matched(list(self._session.inputs), inputs, by_keyword=by_keyword)
        return dict(zip(self._session.outputs, self._session.run(inputs), strict=True))


class OwnProgram(_OwnFile):
    def __init__(self, path: str) -> None:
        from runner.runtimes.program_files import load_program

        super().__init__(path)
        program = load_program(path)
        self._module, spec = program.module(), program.call_spec.in_spec
        args, kwargs = spec.unflatten([0] * spec.num_leaves)
        self._positional, self._keywords = len(leaves(args)), list(kwargs)

    def run(self, inputs: Mapping[str, Tensor], *, by_keyword: bool) -> dict[str, Tensor]:
        wanted = [*list(inputs)[: self._positional], *self._keywords]
        given = list(self.matched(wanted, inputs, by_keyword=by_keyword).values())
        named = dict(zip(self._keywords, given[self._positional :], strict=True))
        try:
            return tensors_by_name(self._module(*given[: self._positional], **named), "output")
        except Exception as error:
            shapes = ", ".join(str(tuple(x.shape)) for x in given)
            raise InputError(f"{self.name} cannot run on {shapes} ({one_line(error)}).") from None
