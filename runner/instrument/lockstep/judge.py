"""The variant's account of what it finds, and the judgements that training and evaluation share."""

from collections.abc import Sequence
from typing import TypeVar

from runner.analysis.errors import counted, listed
from runner.analysis.numerics.difference import ROOT
from runner.analysis.numerics.steps import Agreement, Ledger, Stage, StepDifference
from runner.analysis.report import step_wording as words
from runner.analysis.tensors.distances import finite
from runner.instrument.lockstep.measures import EPSILONS, FINE, coarsest
from runner.instrument.lockstep.paired_call import PairedCall
from runner.instrument.lockstep.rounding import OUTPUTS, TIMES_THE_FLOOR, Errors, Quantity, Rounding
from runner.instrument.lockstep.step_watcher import StepWatcher

T = TypeVar("T")
_TIMES_THE_NOISE = 4


class Judge:
    def __init__(self, watcher: StepWatcher) -> None:
        self.watcher, self.ledger, self.rounding = watcher, Ledger(), Rounding(watcher)
        self.largest_loss = self.largest_gradient = 0.0
        """So far. A small loss is a difference of large terms, and has their rounding."""
        self.loss_sensitivity = 0.0
        """How far the outputs' own rounding moves the loss's gradient at this step."""
        self.conversions: list[int] | None = None
        """Where the outputs differ in training and the loss does not: those that explain it."""
        self._told: set[Stage] = set()
        self._differing: dict[Stage, int] = {}

    def gather(self, value: T) -> list[T]:
        return self.watcher.channel.gather(value)

    def step_of(self, stage: Stage) -> int:
        return self.watcher.step - (stage in (Stage.WEIGHTS, Stage.EVALUATION))

    def noise(self, stage: Stage) -> float:
        return _TIMES_THE_NOISE * self.watcher.settings.noise.get(stage, 0.0)

    def agree(self, stage: Stage, error: float) -> None:
        self.ledger.agree(self.step_of(stage), stage, error)

    def skip(self, stage: Stage, why: str) -> None:
        self.ledger.skip(self.step_of(stage), stage, why)

    def note_once(self, kind: str, text: str) -> None:
        self.ledger.notes.setdefault(kind, text)

    def curve(self, name: str, old: float, new: float) -> None:
        self.ledger.column(self.watcher.step).curves.setdefault(name, (finite(old), finite(new)))

    def differ(
        self,
        stage: Stage,
        cause: str,
        place: str | None = None,
        size: float | None = None,
        kind: str = "",
        lines: Sequence[str | None] = (),
    ) -> None:
        step = self._differing[stage] = self.step_of(stage)
        if self.watcher.passes.script_ended and not self.ledger.has(stage, kind):
            self.ledger.at_the_end.add((stage, kind))
        size = None if size is None else finite(size)
        self.ledger.differ(
            StepDifference(step, stage, place, size, cause, next(iter(lines), None)), kind
        )

    def differs_at_this_step(self, stage: Stage) -> bool:
        return self._differing.get(stage) == self.step_of(stage)

    def keep_floor(self, stage: Stage, kind: str, precision: str, quantity: Quantity) -> None:
        self.ledger.precision = coarsest(self.ledger.precision, precision)
        if floor := self.rounding.measured_floor(kind, precision, quantity):
            self.ledger.floors[stage] = floor
        if self.rounding.failure:
            self.note_once(
                "floor",
                f"A step could not be repeated ({self.rounding.failure}), so rounding was not "
                "measured, and is taken to be 16 units in the last place.",
            )

    def judge_modes(self, call: PairedCall, stage: Stage) -> bool:
        """Whether they differ in a way that matters."""
        if not (call.match and call.other_modes):
            return False
        path, own = call.other_modes[0], call.own.modules
        mode, other = ("train", "eval") if own[path].training else ("eval", "train")
        what = f"{path or call.own.name} ({own[path].kind}) is"
        if len(call.other_modes) == len(own):
            what = f"{call.own.name} is"
        elif len(call.other_modes) > 1:
            what = (
                f"{path or call.own.name} ({own[path].kind}) and "
                f"{counted(len(call.other_modes) - 1, 'more module')} are"
            )
        cause = f"{what} in {mode} mode, and the baseline's in {other} mode."
        if not call.modes_matter:
            self.note_once(f"mode in {stage}", f"{cause} That changes nothing that it computes.")
            return False
        self.differ(stage, cause, path or ROOT, None, "mode", call.own.lines)
        return True

    def judge_randomness(self, call: PairedCall, stage: Stage) -> None:
        if not call.match:
            return
        if call.stream_is_shifted and call.match.is_same:
            cause = (
                "The random stream is shifted: torch's generator is in another state when the "
                "model is called, so it draws other numbers."
            )
            self.differ(stage, cause, ROOT, None, "random", call.own.lines)
        if call.is_split_otherwise:
            return
        own, theirs = call.own.dropouts, call.match.first.dropouts
        new, old = (" and ".join(map(str, sorted(dict(one)))) or "0" for one in (own, theirs))
        places = {(chance, call.modules.get(path)) for chance, path in own}
        cause = ""
        if new != old:
            cause = f"The probability of dropout is {new} against the baseline's {old}."
        elif places != set(theirs) and _have_the_same_layers(call):
            new, old = (
                listed([*dict.fromkeys(path or "the input" for _, path in one)], 4)
                for one in (own, theirs)
            )
            cause = f"Dropout follows {new}, and the baseline's follows {old}."
        if cause:
            self.differ(stage, cause, ROOT, None, "dropout", call.own.lines)

    def outputs_differ(
        self,
        repeated: Sequence[PairedCall],
        compared: Sequence[PairedCall],
        error: float,
        stage: Stage,
        precision: str,
        *,
        kind: str = "training",
    ) -> bool:
        """`error` is the largest of those that were `compared`, on any rank that asks."""

        def is_enough(floors: Errors) -> bool:
            floor = max((e for (name, _), e in floors.items() if name == OUTPUTS[0]), default=0.0)
            return error <= TIMES_THE_FLOOR * floor + EPSILONS[precision] + self.noise(stage)

        floors: Errors = {}
        if error:
            repeats = [one.repeat for one in repeated]
            is_new = not (self.ledger.has(stage, "outputs") or stage in self._told)
            floors = self.rounding.floors(
                repeats, precision, is_enough, kind=kind, may_measure=is_new
            )
            self.keep_floor(stage, kind, precision, OUTPUTS)
        if is_enough(floors):
            self.agree(stage, error)
            return False
        worst = max(compared, key=lambda one: one.error, default=None)
        if worst and worst.error == error and stage not in self._told:
            index = repeated.index(worst)
            layers = {
                w[1]: e
                for (name, w), e in floors.items()
                if name == "layer" and isinstance(w, tuple) and w[0] == index
            }
            self.differ_in_outputs(worst, stage, layers)
        self.ledger.column(self.step_of(stage)).stages[stage] = Agreement.DIFFERENT
        return True

    def differ_in_outputs(self, call: PairedCall, stage: Stage, floors: dict[int, float]) -> None:
        """`floors` has each layer's, by its number."""
        match, own, unit = call.match, call.own, EPSILONS[call.precision]
        assert match
        limit = 16 * unit if call.ends_otherwise else unit + FINE
        first = next(
            (
                (n, p, e)
                for n, p, e in call.layers
                if e > TIMES_THE_FLOOR * floors.get(n, 0) + limit
            ),
            None,
        )
        cause = f"The outputs of {own.name} differ {words.amount(call.error)}"
        if "shape" in call.errors:
            shapes = ([tuple(x.shape) for x in one.outputs.values()] for one in (own, match.first))
            cause = f"The outputs of {own.name} have the shapes {words.against(*shapes)}"
        if first:
            number, place, _ = first
            cause += f", first at {place} ({call.describe_module(place)})."
            if call.has_other_weights(place):
                cause += (
                    " Its weights differ: one arm has changed them since the last update, as by "
                    "loading a checkpoint."
                )
            elif (
                "BatchNorm" in own.modules[place].kind and match.count != match.counts[match.first]
            ):
                sizes = words.against(match.count, match.counts[match.first])
                cause += f" BatchNorm takes its statistics over other groups: {sizes} items a call."
            elif call.describe_module(place) == own.modules[place].kind:
                before = [path for n, path, _ in call.layers if n < number]
                after = f" after {before[-1]} and" if before else ""
                cause += (
                    f" Its settings agree, so the cause is in its code, or in what runs{after} "
                    "before it."
                )
        elif call.layers:
            place = ROOT
            cause += f", after {call.layers[-1][1]}, the last module that agrees."
        else:
            place, cause = ROOT, f"{cause}."
        if call.draws_otherwise:
            cause += " The model also uses the random stream differently, so its draws differ."
        if not self.ledger.layers:
            self.ledger.layers = [(path, error) for _, path, error in call.layers]
        known = (one for (_, kind), one in self.ledger.found.items() if kind == "outputs")
        if any(one.place == place and one.stage is not stage for one in known):
            self._told.add(stage)  # training and evaluation have met the same module
        else:
            self.differ(stage, cause, place, call.error, "outputs", own.lines)


def _have_the_same_layers(call: PairedCall) -> bool:
    """Those with weights, in the order in which they ran."""
    assert call.match
    own, old = (
        [layer.path for layer in one.layers if one.modules[layer.path].weight is not None]
        for one in (call.own, call.match.first)
    )
    return [call.modules.get(path) for path in own] == old
