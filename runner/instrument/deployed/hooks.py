"""Hearing a script's calls of ONNX Runtime, OpenVINO and ExecuTorch. Imports none of them."""

import gc
import glob
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.cache.recording import ReadRecorder, unrecorded
from runner.cache.run_folder import RunFolder
from runner.instrument.lockstep.settings import ONLY_EVALUATES, USES_A_RUNTIME
from runner.instrument.run_failures import end_with
from runner.patches import RUNTIME_CALLS, RUNTIME_LOADS, UNWATCHED_CALLS, patch

if TYPE_CHECKING:
    from runner.instrument.deployed.watcher import Watcher


@dataclass(frozen=True)
class Watching:
    """What a run wants of such calls."""

    outputs_to: str | None = None
    baseline_outputs: str | None = None
    class_axis: int | str | None = None
    lockstep: str | None = None
    """The folder in which to say that there are any."""
    is_survey: bool = False


class _Thread(threading.local):
    is_within = False


_thread = _Thread()


@contextmanager
def within_a_model() -> Iterator[None]:
    """Such calls are then parts of a torch module's, or our own."""
    before, _thread.is_within = _thread.is_within, True
    try:
        yield
    finally:
        _thread.is_within = before


def install(folder: RunFolder, wanted: Watching, watcher: Callable[[], "Watcher"]) -> None:
    def call(name: str, native: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.is_within:
            return native(*args, **kwargs)
        if wanted.is_survey and "torch" not in sys.modules:  # it has no torch to be asked about
            end_with(folder, lambda: None)
        if wanted.lockstep:
            _tell_lockstep(Path(wanted.lockstep))
        with within_a_model():
            return (
                watcher().call(name, native, args, kwargs)
                if wanted.outputs_to
                else native(*args, **kwargs)
            )

    def load(name: str, native: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = [x for x in (*args[:2], *kwargs.values()) if isinstance(x, str | os.PathLike)]
        with unrecorded():
            paths = [os.fspath(path) for path in given if os.path.isfile(path)][:1]
            stems = (glob.escape(os.path.splitext(path)[0]) for path in paths)
            weights = [
                n
                for stem in stems
                for end in (".bin", ".*data", "*.ptd")
                for n in glob.glob(stem + end)
            ]
        for path in (*paths, *weights) if ReadRecorder.current else ():
            ReadRecorder.current.opened(path, writing=False)  # type: ignore[union-attr]
        loaded = native(*args, **kwargs)
        if wanted.outputs_to and not _thread.is_within:
            with within_a_model():
                watcher().loaded(name, paths[0] if paths else None, args, kwargs, loaded)
        return loaded

    for name in RUNTIME_LOADS:
        patch(name, partial(load, name))
    for name in (*RUNTIME_CALLS, *UNWATCHED_CALLS) if wanted != Watching() else ():
        patch(name, partial(call, name))


def _tell_lockstep(folder: Path) -> None:
    with unrecorded():
        if (folder / USES_A_RUNTIME).exists():
            return
        optimizer = getattr(sys.modules.get("torch.optim"), "Optimizer", ())
        if not any(issubclass(type(one), optimizer) for one in gc.get_objects()):
            (folder / ONLY_EVALUATES).touch()
        (folder / USES_A_RUNTIME).touch()
