"""Noticing that the score may come from a file in another runtime, which no swap reaches."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from runner.instrument.events import Observer
from runner.instrument.spec import RunSpec
from runner.patches import RUNTIME_CALLS, UNWATCHED_CALLS, patch


class OtherRuntimes(Observer):
    @classmethod
    def is_wanted(cls, spec: RunSpec) -> bool:
        return bool(spec.rewrites) and not (spec.sampling or spec.runtime or spec.lockstep)

    def start(self) -> None:
        self._ran = self._exported = False
        for name in (*RUNTIME_CALLS, *UNWATCHED_CALLS):
            patch(name, self._run)
        patch("torch.onnx:export", self._export)

    def before_backward(self, roots: Sequence[Tensor], *, keeps_graph: bool) -> None:
        self._ran = False  # it was a teacher, or prepared the data

    def at_exit(self) -> None:
        if self._ran and not self._exported:
            self.tap.note("other_runtime")

    def _run(self, native: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._ran = True
        return native(*args, **kwargs)

    def _export(self, native: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._exported = True
        return native(*args, **kwargs)
