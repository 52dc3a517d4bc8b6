"""Recording a script's calls of another runtime, as those of a torch module are recorded."""

import os
import re
import threading
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.analysis.notes import Note
from runner.analysis.outputs.batches import Inputs
from runner.analysis.outputs.record import (
    ON_THEIR_INPUTS,
    RUNTIME,
    SUFFIX,
    USES,
    RecordReader,
    mark_incomplete,
)
from runner.analysis.outputs.recorder import Recorder
from runner.analysis.outputs.scored_items import (
    NOT_THE_ITEM,
    ItemGroup,
    packed,
    place_in_the_code,
    sketched,
)
from runner.cache.recording import ReadRecorder, unrecorded
from runner.cache.run_folder import ITEMS, RUNTIME_NOTES, RunFolder, append_line
from runner.instrument.deployed.hooks import Watching, within_a_model
from runner.instrument.deployed.runtime_calls import (
    TITLES,
    RuntimeCall,
    onnx_precision,
    openvino_precision,
    seen,
)
from runner.instrument.deployed.same_inputs import on_their_inputs
from runner.patches import UNWATCHED_CALLS

_STATE = re.compile(r"past|cache|present", re.I)
_FEW_ITEMS = 16


@dataclass(eq=False)
class _Site:
    """The calls of one model from one place in the code."""

    model: str
    first: RuntimeCall
    calls: list[int] = field(default_factory=list)
    batches: set[tuple[int, ...]] = field(default_factory=set)
    groups: list[ItemGroup] = field(default_factory=list)

    @property
    def items(self) -> int:
        return len({key for batch in self.batches for key in batch})


class Watcher:
    """For one process."""

    def __init__(self, folder: RunFolder, wanted: Watching) -> None:
        assert wanted.outputs_to and ReadRecorder.current
        self._folder, self._wanted, self._outputs_to = folder, wanted, Path(wanted.outputs_to)
        self._recorder: Recorder | None = None
        self._names: dict[object, str] = {}
        self._sites: dict[object, _Site] = {}
        self._last_path: str | None = None
        self._checked: set[object] = set()
        """The models whose precision is known."""
        self._notes: dict[Note, None] = {}
        self._lock, self._pid = threading.Lock(), os.getpid()
        ReadRecorder.current.at_exit.append(self._exit)

    def loaded(self, name: str, path: str | None, args: Any, kwargs: Any, result: Any) -> None:
        self._last_path = path or (self._last_path if name.endswith("compile_model") else None)
        if name.endswith("compile_model"):
            model, file = (
                args[1] if args[1:] else kwargs["model"],
                os.path.basename(self._last_path or "the model"),
            )
            with unrecorded():
                self._notes |= dict.fromkeys(openvino_precision(args[0], model, result, file))

    def call(self, name: str, native: Any, args: Any, kwargs: Any) -> Any:
        returned, title = native(*args, **kwargs), TITLES[name.partition(".")[0]]
        with self._lock, unrecorded():
            if os.getpid() != self._pid:  # a fork
                self._pid, self._recorder, self._sites = os.getpid(), None, {}
            if name.startswith("onnxruntime"):
                self._check_precision(args[0])
            if name in UNWATCHED_CALLS:
                self._notes[Note("runtime_unwatched", (title, name.rpartition(".")[2]))] = None
                mark_incomplete(self._outputs_to)
            else:
                self._add(title, seen(name, native, args, kwargs, returned))
        return returned

    def _check_precision(self, session: Any) -> None:
        if (model := session._model_path or id(session)) not in self._checked:
            self._checked.add(model)
            file = os.path.basename(session._model_path or "the model")
            self._notes |= dict.fromkeys(onnx_precision(session, file))

    def _add(self, title: str, call: RuntimeCall) -> None:
        inputs, outputs = (
            {n: x for n, x in own.items() if not _STATE.search(n)}
            for own in (call.inputs, call.outputs)
        )
        if not outputs:
            return
        path = call.path or self._last_path
        if not self._recorder:
            self._recorder = Recorder(self._outputs_to, self._wanted.class_axis)
            self._recorder.writer.note(RUNTIME, (title, path))
            self._recorder.writer.note(USES, {})
        shown = os.path.basename(path) if path else f"the model in {title}"
        name = self._names.setdefault(call.model, f"{len(self._names)} {shown}")
        place = place_in_the_code(name)
        site = self._sites.setdefault(place, _Site(name, call))
        given = Inputs(inputs, has_state=len(inputs) < len(call.inputs))
        before, anew = self._recorder.items, not site.calls
        site.calls.append(self._recorder.calls)
        items = self._recorder.add(name, given, outputs, anew=anew)
        own = [x for n, x in inputs.items() if x.ndim and x.size and not NOT_THE_ITEM.search(n)]
        if self._recorder.items > before:
            site.batches.add(tuple(items.keys))
            site.groups += (
                [sketched(place, max(own, key=lambda x: x.size), given.mask)] if own else []
            )

    def _exit(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock, unrecorded(), within_a_model(), suppress(FileNotFoundError):
            for note in self._notes:
                append_line(self._folder.path / RUNTIME_NOTES, vars(note))
            if not self._recorder:
                return
            scoring = self._scoring_sites()
            others = (site for site in self._sites.values() if site not in scoring)
            self._recorder.writer.leave_out([number for site in others for number in site.calls])
            groups = [ItemGroup.of_all(site.groups) for site in scoring if site.groups]
            (self._folder.path / f"runtime-{self._pid}{ITEMS}").write_bytes(packed(groups))
            records = (
                sorted(Path(self._wanted.baseline_outputs).glob(f"*{SUFFIX}"))
                if self._wanted.baseline_outputs
                else []
            )
            for path in records[:1]:
                with closing(RecordReader(path)) as baseline:
                    for site in {site.model: site for site in reversed(scoring)}.values():
                        self._recorder.writer.note(
                            f"{ON_THEIR_INPUTS} {site.model}", on_their_inputs(baseline, site.first)
                        )

    def _scoring_sites(self) -> list[_Site]:
        """Without those that warm a model up on a few items first, or time it on one batch."""
        found = []
        for site in self._sites.values():
            main = max(
                (s for s in self._sites.values() if s.model == site.model),
                key=lambda s: (s.items, s.calls[0]),
            )
            is_one_batch = len(site.batches) == 1
            warms_up = site.calls[0] < main.calls[0] and (is_one_batch or site.items < _FEW_ITEMS)
            is_timed = is_one_batch and len(site.calls) > 1
            found += [site] if site is main or not (warms_up or is_timed) else []
        return found
