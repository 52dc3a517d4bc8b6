"""`diff` of two scripts of which one calls another runtime itself: each is evaluated, in turn."""

import shutil
from dataclasses import replace
from pathlib import Path

from runner.analysis.coverage import Coverage
from runner.analysis.errors import InputError
from runner.analysis.numerics.difference import EQUAL, Difference, Kind, Measurement
from runner.analysis.numerics.steps import Ledger
from runner.analysis.outputs.changes import OutputChanges
from runner.analysis.outputs.matching import compare_records
from runner.analysis.outputs.stages import with_scores
from runner.analysis.report.run_notes import UNSEEN, word
from runner.execution.requests import calibrated, finished, scratch_run
from runner.execution.worker import Worker
from runner.modes import Mode
from runner.store.results import MODEL_OUTPUTS, OUTPUT, Outcome
from runner.tasks.interface import Arm


def compare_scripts(
    baseline: Arm, variant: Arm, seed: int, worker: Worker, logs: Path
) -> tuple[Difference, Ledger]:
    outcomes, records = list[Outcome](), list[Path]()
    try:
        for side, arm in (("baseline", baseline), ("variant", variant)):
            worker.say(f"A script calls another runtime, so the {side} is run to its end.")
            arm = calibrated(replace(arm, mode=Mode(apply="evaluation")), seed, worker)
            run = scratch_run(arm, seed, placement := worker.place(arm), {}, worker)
            theirs = records[0] if records else None
            records.append(run.folders[0] / MODEL_OUTPUTS)
            run = replace(run, outputs_to=records[-1], baseline_outputs=theirs)
            found, _ = finished(run, placement, worker)
            assert isinstance(found, list)
            outcomes += found
            if found[0].error and not found[0].unread:
                raise InputError(f"The {side} failed. {found[0].error}")
            if (run.folders[0] / OUTPUT).exists():
                shutil.copy(run.folders[0] / OUTPUT, logs / f"{side}.log")
        changes = compare_records(
            *records, class_axis=variant.task.axis_of_classes, in_order=True, by_stage=True
        )
    finally:
        for record in records:
            shutil.rmtree(record.parent, ignore_errors=True)
    old, new = outcomes
    notes = list(dict.fromkeys(note for one in outcomes for note in one.notes))
    if not (changes and changes.deployed):
        why = " ".join(word(note) for note in notes if note.code == "runtime_unwatched")
        raise InputError(f"No call of a model was seen in one of the arms. {why}".strip())
    if old.metric == new.metric:
        changes = with_scores(
            changes, old.metric, old.score, new.score, max(old.score_precision, new.score_precision)
        )
    assert changes.deployed
    scores = [
        f"The {side}'s {one.metric} is {one.score:g}."
        for side, one in zip(("baseline", "variant"), outcomes, strict=True)
        if one.score is not None
    ]
    unseen = tuple(UNSEEN[note.code].format(*note.values) for note in notes if note.code in UNSEEN)
    answer = replace(_answer(changes), notes=(*scores, *map(word, notes)))
    is_scored = old.metric == new.metric and scores[1:] and changes.agree
    left_out = () if is_scored else ("the code that turns outputs into a score",)
    covered = (f"the inputs and outputs of {', '.join(changes.models)} on {changes.items:,} items",)
    unseen += () if answer.differences else changes.unseen
    return answer.covering(Coverage(covered, left_out, unseen)), Ledger(
        items=changes.deployed.shown
    )


def _answer(changes: OutputChanges) -> Difference:
    assert changes.deployed
    differences, error = (
        changes.deployed.differences,
        changes.error.relative if changes.error else None,
    )
    found = replace(
        EQUAL,
        measurements=(Measurement("output", "eval", "float32", None, error, None),)
        if changes.error
        else (),
        scope=f"all {changes.items:,} items",
        steps_compared=0,
        differences=differences,
        next_step="Only evaluate gives a verdict on the scores.",
    )
    if changes.deployed.is_in_the_file:
        advice = "The fault is in the file, so blame can find its node."
        found = replace(found, next_step=advice, model_file=changes.deployed.file)
    if differences:
        return replace(found, kind=Kind.DIFFERENT, cause=" ".join(one.cause for one in differences))
    cause = f"The outputs in {changes.deployed.runtime} agree to {error or 0:.1g}."
    return replace(found, kind=Kind.ROUNDING, cause=cause) if error else found
