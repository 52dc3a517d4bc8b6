"""`diff --whole-run`: the baseline runs as it is, and the rewrites are tried beside it.

At a sampled step each call's inputs are copied, and then the gradient that its output gets. Both
sides run on those copies at the start of a later step, with the random state put back afterwards.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from runner.analysis.coverage import Coverage
from runner.analysis.errors import InputError, NotApplicableError
from runner.analysis.numerics import probes, progress
from runner.analysis.numerics.classification import Effort, leaving_no_trace
from runner.analysis.numerics.difference import MODES, Kind, WholeRun, after_comma
from runner.analysis.numerics.observe import named
from runner.analysis.numerics.pair import Pair
from runner.analysis.numerics.state import copy_module
from runner.analysis.tensors.gpus import is_capturing
from runner.analysis.tensors.torch_internals import modes_off, modes_on
from runner.inspection.call_findings import CallClassifier, Finding, by_place, combined
from runner.inspection.folder_report import FolderReport
from runner.inspection.questions import DiffQuestion
from runner.inspection.sites import Site, SiteRecorder
from runner.inspection.variant_diff import REPLAYS, effort_for, times
from runner.patches import patch
from runner.rewriting.in_force import inside_the_model, recomputing, running
from runner.rewriting.replacements import replacement_for
from runner.rewriting.resolved import Swap
from runner.rewriting.rewrite import Rewrite, never_fired
from runner.rewriting.swaps import Computation, Swaps

_FREE_SECONDS, _SHARE_OF_THE_RUN = 3, 0.25
_STEPS_TO_WAIT = 8  # for a gradient: other models may be called before the backward pass
_SECONDS_A_LINE = 15
_STEPS_TO_FIRE = 64
Key = tuple[str, Rewrite, str | None]
"""A place, its rewrite and a mode."""


@dataclass
class _Step:
    number: int
    sites: list[Site] = field(default_factory=list)
    awaited: list[dict[str, Tensor]] = field(default_factory=list)


class Shadow(Swaps):
    """Swaps nothing. A step is a call of a model, with whatever follows it up to the next."""

    def __init__(self, question: DiffQuestion, report: FolderReport, *, look_up: bool) -> None:
        super().__init__(question.variant, look_up=look_up)
        self._findings, self._recorder = StepFindings(question, report), SiteRecorder(self)
        self._step: _Step | None = None
        self._waiting: list[_Step] = []
        self._steps, self._began, self._spent = 0, 0.0, 0.0
        self._had_gradients = True
        self._models: dict[nn.Module, tuple[nn.Module, str]] = {}
        self._keep_function: Callable[[], None] = lambda: None
        self.before_call = self._before_function
        patch("torch.nn:Module._call_impl", self._module)
        patch("torch.autograd:grad", self._grad)

    def adopt(self, model: nn.Module, *, place: str = "") -> nn.Module:
        if not place:
            self.learn_names(model)
        classes = tuple(swap.target for swap in self.all if swap.is_module)
        for module in model.modules():
            if isinstance(module, classes):
                self._models[module] = model, place
        return model

    def fire(self, swap: Swap, place: str, new: Computation, old: Computation) -> Any:
        if self.paused:
            return NotImplemented
        recorded = len(self._recorder.sites)
        self._keep_function()
        own = self._recorder.sites[recorded:]
        running.swaps.append(swap)
        try:
            output = old()
        finally:
            running.swaps.pop()
        self.count(swap, place)
        self._await_gradient(own, output)
        return output

    def __enter__(self) -> Swaps:
        if not (inside_the_model() or recomputing() or self.paused):
            self._next_step()
        return super().__enter__()

    def finish(self) -> None:
        if self._steps:
            self._step = None
            self._compare(everything=True)
            with self._aside():
                self._findings.report(self._steps, self)

    def _grad(self, native: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._findings.twice |= bool(kwargs.get("create_graph")) and not self.paused
        return native(*args, **kwargs)

    def _next_step(self) -> None:
        self._steps, self._step = self._steps + 1, None
        self._began = self._began or time.monotonic()
        if is_capturing():
            self._findings.unseen = (REPLAYS,)
            return
        self._compare(everything=False)
        if self._steps % _STEPS_TO_WAIT == 0:
            self._findings.so_far(self._steps, self)
        own = time.monotonic() - self._began - self._spent
        allowed = _FREE_SECONDS + _SHARE_OF_THE_RUN * own
        gradients = torch.is_grad_enabled()
        # The first evaluation after some training is worth more than another step of it.
        if self._spent <= allowed * (1 if gradients == self._had_gradients else 2):
            if not any(step.awaited for step in self._waiting) or self._spent < _FREE_SECONDS:
                self._step, self._had_gradients = _Step(self._steps), gradients
                self._waiting.append(self._step)
                modules = list(self._names)
                mode = "train" if gradients and any(m.training for m in modules) else "eval"
                self._recorder.start(modules, mode=mode, gradients="all" if gradients else "none")

    def _compare(self, *, everything: bool) -> None:
        for step in list(self._waiting):
            late = everything or self._steps > step.number + _STEPS_TO_WAIT
            if late or not step.awaited or any(step.awaited):
                self._waiting.remove(step)
                with self._aside():
                    self._findings.compare(step.number, step.sites)

    def _before_function(self, *call: Any) -> Callable[[], None]:
        recording = self._step and not (self.paused or recomputing())
        self._keep_function = self._recorder.function(*call) if recording else lambda: None
        return lambda: None

    def _module(self, native: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.paused or module not in self._models:
            return native(module, *args, **kwargs)
        model, place = self._models[module]
        place, recorded = place or self.place_of(module), len(self._recorder.sites)
        for swap in self.all:
            if swap.is_module and isinstance(module, swap.target) and swap.covers([place]):
                self.count(swap, place)
                if self._step and not recomputing() and swap.applies_now():
                    self._keep_module(swap, module, str(place), model, args, kwargs)
        own = self._recorder.sites[recorded:]
        output = native(module, *args, **kwargs)
        self._await_gradient(own, output)
        return output

    def _keep_module(
        self, swap: Swap, old: nn.Module, place: str, model: nn.Module, args: Any, kwargs: Any
    ) -> None:
        always = replace(swap, rewrite=replace(swap.rewrite, when="always"))
        with self._aside(), modes_off():
            new = replacement_for(always, copy_module(old), place, model)
            pair = None if new is None else Pair(copy_module(old), new)
        if pair:
            self._recorder.module(place, swap.rewrite, pair, args, kwargs)

    def _await_gradient(self, sites: list[Site], output: Any) -> None:
        for site in sites if self._step else ():
            assert self._step
            cotangents: dict[str, Tensor] = {}
            with modes_off():
                weights = {
                    n: x.clone() for n, x in enumerate(site.call.inputs) if not site.call.data[n]
                }
                outputs = {n: x for n, x in named(output) if torch.is_tensor(x) and x.requires_grad}
                for name, tensor in outputs.items():
                    if tensor.grad_fn:
                        tensor.register_hook(partial(_keep_gradient, cotangents, name))
            call = replace(site.call.with_inputs(weights), cotangents=cotangents)
            self._step.sites.append(replace(site, call=call))
            self._step.awaited += [cotangents] if outputs else []

    @contextmanager
    def _aside(self) -> Iterator[None]:
        began, self.paused = time.monotonic(), True
        try:
            with leaving_no_trace(), _without_autocast(), modes_on():
                yield
        except InputError as error:
            self._findings.refuse(error)
        finally:
            self.paused = False
            self._spent += time.monotonic() - began


@contextmanager
def _without_autocast() -> Iterator[None]:
    before = {device: torch.is_autocast_enabled(device) for device in ("cpu", "cuda")}
    try:
        for device in before:
            torch.set_autocast_enabled(device, False)
        yield
    finally:
        for device, enabled in before.items():
            torch.set_autocast_enabled(device, enabled)


def _keep_gradient(kept: dict[str, Tensor], name: str, gradient: Tensor | None) -> None:
    if gradient is not None:
        kept[name] = gradient.detach().clone()


class StepFindings:
    """What the compared steps of a whole run add up to."""

    def __init__(self, question: DiffQuestion, report: FolderReport) -> None:
        self._question, self._report = question, report
        self._classifier = CallClassifier(Effort(probes=False))
        self.twice = False
        """The run has asked for a gradient's own graph."""
        self.unseen: tuple[str, ...] = ()
        self._compared: set[int] = set()
        self._apart: set[int] = set()
        self._agreed: set[tuple[str, Rewrite]] = set()
        self._first_apart: dict[Key, Finding] = {}
        self._latest: dict[Key, Site] = {}
        self._next_line = time.monotonic() + _SECONDS_A_LINE / 3

    def compare(self, step: int, sites: Sequence[Site]) -> None:
        sites = [
            site for site in sites if site.call.mode in (self._question.options.modes or MODES)
        ]
        findings = self._classifier.classify_all(sites)
        self._compared |= {step} if findings else set()
        self._latest |= {(site.place, site.rewrite, site.call.mode): site for site in sites}
        for found in (finding for finding in findings if finding.apart_here):
            if not self._apart:
                self._report.say(f"Step {step}: the sides part at {found.place}. The run goes on.")
            self._apart.add(step)
            key = found.place, found.rewrite, found.mode
            self._first_apart.setdefault(key, self._dated(found, step))
        self._agreed |= {(one.call, one.rewrite) for one in findings if not one.apart_here}

    def so_far(self, step: int, swaps: Swaps) -> None:
        if step == _STEPS_TO_FIRE and not any(swaps.fired.values()):  # the run may take a day
            self._refuse_idle_rewrites(swaps)
        if time.monotonic() > self._next_line:
            self._next_line = time.monotonic() + _SECONDS_A_LINE
            counts = f"{len(self._compared)} compared, {len(self._apart)} apart"
            self._report.say(f"Step {step}: {counts}")

    def report(self, steps: int, swaps: Swaps) -> None:
        """The probes are made from the last calls, which have the trained weights."""
        self._refuse_idle_rewrites(swaps)
        latest, options = list(self._latest.values()), self._question.options
        with progress.shown(self._report.say):
            sites = [replace(site, call=replace(site.call, cotangents={})) for site in latest]
            probed = CallClassifier(effort_for(options, (), twice=self.twice)).classify_all(sites)
            largest = {s.rewrite: s for s in sorted(sites, key=lambda site: site.call.size)}
            timings = times(list(largest.values()))
        if not (probed or self._first_apart):
            raise InputError(
                next(iter(self._classifier.not_compared), "No call could be compared.")
            )
        parted = {key[:2] for key in self._first_apart}
        others = [one for one in probed if (one.place, one.rewrite) not in parted]
        found = combined(by_place([*self._first_apart.values(), *others]))
        leads = [
            f"A probe may show why: {after_comma(one.difference.cause)}"
            for one in probed
            if (one.place, one.rewrite) in parted and one.difference.trigger and not one.apart_here
        ]
        changes = [f"the change to {key}" for key in self._question.also_changes]
        skipped = steps - len(self._compared)
        self._report.found(
            replace(
                found,
                notes=(*leads[:1], *found.notes, *swaps.missed),
                not_covered=(
                    *found.not_covered,
                    *self.unseen,
                    *([f"{skipped} steps"] if skipped else []),
                ),
                also_changes=self._question.also_changes,
                timings=timings,
                scope=f"{len(self._compared)} of the run's {steps} steps",
                whole_run=WholeRun(
                    steps=steps,
                    compared_steps=len(self._compared),
                    last_compared_step=max(self._compared),
                    reached_at=min(self._apart, default=None),
                    steps_apart=len(self._apart),
                ),
            ).covering(Coverage(unseen=(*changes, *[*self._classifier.not_compared][:2])))
        )

    def refuse(self, error: InputError) -> NoReturn:
        self._report.refuse(error)

    def _dated(self, finding: Finding, step: int) -> Finding:
        """Where such calls used to agree, it is the values that have changed: an edge."""
        found = finding.difference
        if (finding.call, finding.rewrite) in self._agreed:
            found = replace(found, kind=Kind.EDGE)
        cause = found.cause.replace(probes.GIVEN.name, "the real ones")
        dated = replace(found, cause=f"At step {step}, {after_comma(cause)}")
        return replace(finding, difference=dated, probed=True, same_as=None)

    def _refuse_idle_rewrites(self, swaps: Swaps) -> None:
        if reason := never_fired(swaps.fired, swaps.missed):
            self.refuse(NotApplicableError(reason))
