"""From the ledger of two runs in lockstep to `diff`'s answer."""

from collections.abc import Iterator, Sequence

from runner.analysis.coverage import Coverage
from runner.analysis.errors import counted
from runner.analysis.numerics.difference import Difference, Kind, Layer, Measurement
from runner.analysis.numerics.steps import Ledger, Stage, StepDifference
from runner.analysis.numerics.wording import LATER_STEPS
from runner.analysis.report.run_notes import NOT_REACHED, UNSEEN
from runner.analysis.report.step_wording import SKIPPED_BY_A_SCALER
from runner.analysis.tensors.distances import finite

_NOUNS = {
    Stage.WEIGHTS: "initial weights",
    Stage.BATCH: "batches",
    Stage.MODE: "modes",
    Stage.FORWARD: "outputs",
    Stage.LOSS: "losses",
    Stage.RANKS: "agreement between ranks",
    Stage.GRADIENT: "gradients",
    Stage.UPDATE: "updates",
    Stage.EVALUATION: "evaluations",
}
_WORTH_SAYING = Stage.BATCH, Stage.FORWARD, Stage.LOSS, Stage.GRADIENT, Stage.UPDATE


def answer_from(ledger: Ledger, *, dropout_off: bool, modes: Sequence[str] | None) -> Difference:
    """`modes` are those whose differences decide the class. By default both do."""
    found = sorted(ledger.found.values(), key=lambda one: (one.step, one.stage.order))
    aside = [one for one in found if modes and _mode_of(one) not in (*modes, None)]
    found = [one for one in found if one not in aside]
    notes = [text for kind, text in ledger.notes.items() if kind != "settings" or not found]
    if found:
        kind, cause = Kind.DIFFERENT, f"{found[0]}{_agreeing_until(found[0], ledger)}"
    elif any(ledger.rounding.values()):
        precision = (
            "rounding" if ledger.precision == "float32" else f"the rounding of {ledger.precision}"
        )
        kind, cause = (
            Kind.ROUNDING,
            f"At every step, the runs differ only by {precision}.",
        )
    else:
        kind, cause = Kind.IDENTICAL, "Every value compared is equal, bit for bit."
    dropout = (
        "Dropout was off in both arms, as they split or order their items differently. Only "
        "its probabilities, and the layers that it follows, were compared.",
    )
    measurements = [
        Measurement(stage.value, None, ledger.precision, None, finite(ledger.rounding[stage]), None)
        for stage in Stage
        if stage in ledger.rounding
    ]
    measurements += [
        Measurement(
            one.stage.value, _mode_of(one), ledger.precision, None, one.size, None, one.place or ""
        )
        for one in found
    ]
    first = next((n for n, (_, error) in enumerate(ledger.layers) if error), 0)
    answer = Difference(
        kind,
        cause,
        measurements=tuple(measurements),
        notes=(*(dropout if dropout_off and found else ()), *map(str, aside), *notes),
        provisos=dropout if dropout_off else (),
        layers=tuple(Layer(name, finite(error)) for name, error in ledger.layers[first:]),
        equal_layers=tuple(name for name, _ in ledger.layers[:first]),
        scope=_scope(ledger),
        trains=ledger.steps > 0,
        steps_compared=ledger.steps,
        differences=tuple(found),
        floors={stage.value: floor for stage, floor in ledger.floors.items()},
        packages=ledger.packages,
    )
    return answer.covering(_coverage(ledger, is_different=bool(found)))


def _mode_of(difference: StepDifference) -> str | None:
    return {Stage.WEIGHTS: None, Stage.EVALUATION: "eval"}.get(difference.stage, "train")


def _agreeing_until(first: StepDifference, ledger: Ledger) -> str:
    missed = {stage for (stage, _), (step, _) in ledger.skipped.items() if step <= first.step}
    stages = [s for s in _WORTH_SAYING if s.order < first.stage.order and ledger.compared[s]]
    nouns = [_NOUNS[stage] for stage in stages if stage not in missed]
    if not (nouns and first.step):
        return ""
    if first.step > 1 and not missed:
        return f" All earlier steps agree, and so do this step's {_joined(nouns)}."
    return f" Up to there, {_joined(nouns)} agree."


def _scope(ledger: Ledger) -> str:
    steps = counted(ledger.steps, "step")
    if ledger.is_whole:
        return f"all {steps} of the run" if ledger.steps else "the whole run, which trains nothing"
    return f"the first {steps}"


def _coverage(ledger: Ledger, *, is_different: bool) -> Coverage:
    stages = [_NOUNS[s] for s in Stage if ledger.compared[s] and s is not Stage.EVALUATION]
    covered = [f"{_joined(stages)} in {_scope(ledger)}"] if stages else []
    if ledger.compared[Stage.EVALUATION]:
        items = ledger.evaluated
        covered.append(f"{counted(items, 'item')} evaluated" if items else "one batch in eval mode")
    if max(ledger.ranks) > 1:
        covered.append(f"all ranks ({ledger.ranks[1]} against {ledger.ranks[0]})")
    left_out, unseen = list(ledger.left_out), list(ledger.unseen)
    left_out += [] if ledger.is_whole else [LATER_STEPS]
    left_out += ["the code that turns outputs into a score"] if ledger.evaluated else []
    left_out += [] if ledger.evaluated else ["an evaluation, as none was compared"]
    for stage, why, text in _skipped(ledger):
        is_excused = why == SKIPPED_BY_A_SCALER and ledger.compared[stage]
        (left_out if is_different or is_excused else unseen).append(text)
    if not (ledger.steps or ledger.compared[Stage.EVALUATION] or is_different):
        unseen.append("any call of the model, as the arms have none on the same items")
    for phrases, into in ((NOT_REACHED, left_out), (UNSEEN, unseen)):
        into += [phrases[n.code].format(*n.values) for n in ledger.run_notes if n.code in phrases]
    return Coverage(tuple(covered), tuple(left_out), tuple(unseen))


def _skipped(ledger: Ledger) -> Iterator[tuple[Stage, str, str]]:
    together: dict[tuple[str, int, int], list[Stage]] = {}
    for (stage, why), (first, count) in ledger.skipped.items():
        together.setdefault((why, first, 1 if stage is Stage.EVALUATION else count), []).append(
            stage
        )
    for (why, first, count), stages in together.items():
        when = f"step {first}" if count == 1 else f"{count:,} steps from step {first} on"
        yield stages[0], why, f"{_joined([_NOUNS[s] for s in stages])} at {when}, since {why}"


def _joined(nouns: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(nouns[:-1]), nouns[-1])))
