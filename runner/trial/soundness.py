"""What a pair's results show to be wrong with the trial itself."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from runner.analysis.errors import InputError
from runner.config.plan import about
from runner.config.schema import Arm, ExternalArm, ExternalTask, LoopArm
from runner.record.results import Result
from runner.swapping.firing import never_fired
from runner.trial.scores import Scores

_ABOVE_CHANCE = 0.05
OPENING_SEEDS = 2
"""Seeds of a script or function that run, and are examined, before the rest are launched."""


class ContaminatedError(InputError):
    """Runs have affected one another through their files, so none of them may be used."""


def refuse_unsound(scores: Scores) -> None:
    """Raise where a verdict on the user's own code would look confident and mean nothing."""
    planned = scores.pair.planned
    if not isinstance(planned.variant, ExternalArm):
        return
    for arm, results in ((planned.baseline, scores.baseline), (planned.variant, scores.variant)):
        if results and (reason := never_fired(results[0].fired, results[0].warnings)):
            raise InputError(about(arm, reason))
        if len(results) >= OPENING_SEEDS and _ignores_the_seed(results):
            raise InputError(
                f"The {arm.task.name} fixes its own seed: seeds {results[0].seed} and "
                f"{results[1].seed} began from the same weights, or gave the very same result. "
                "Pass the seed, as in task.args='--seed {seed}', or remove the fixed one."
            )
    if reason := _contamination(scores):
        raise ContaminatedError(
            f"{reason} Give each run its own folder, with {{run_dir}} in task.args or a temporary "
            "folder, and remove the checkpoints that are there."
        )
    if len(metrics := {result.metric for result in scores.baseline + scores.variant}) > 1:
        raise InputError(f"The runs give different scores ({sorted(metrics)}). Set task.metric.")
    same = all(map(_same_run, scores.baseline, scores.variant))
    if (
        same
        and len(scores.variant) >= OPENING_SEEDS
        and planned.baseline.variant.rewrites == planned.variant.variant.rewrites
    ):
        raise InputError(
            f"variant={planned.variant.variant.name} changes nothing: it ran the same ops as "
            f"{planned.baseline.variant.name} and got the same scores, so it would be reported as "
            f"harmless. Check that the script acts on its args ({planned.variant.variant.args})."
        )


def warnings_for(scores: Scores) -> Iterator[str]:
    """Warnings to stand beside the verdict."""
    baseline, variant = scores.pair.planned.baseline, scores.pair.planned.variant
    for result in scores.baseline + scores.variant:
        yield from result.warnings
        for path in result.reads.rewritten[:1] if result.reads else ():
            yield (
                f"Runs read files such as {Path(path).name} and rewrite them, so one may affect "
                "the next."
            )
    meant_to_differ = isinstance(baseline, LoopArm) and _start(baseline) != _start(variant)
    seeds = list(zip(scores.baseline, scores.variant, strict=True))
    unpaired = sum(_unpaired(old, new) for old, new in seeds)
    if unpaired and not meant_to_differ and not scores.pair.planned.inference:
        yield (
            f"Pairing failed: on {unpaired} of {len(seeds)} seeds the arms began from different "
            "weights. Look for unseeded randomness, or a checkpoint that one run leaves for the "
            "next."
        )
    chance, finite = (
        scores.pair.checked.chance,
        [r.score for r in scores.baseline if r.score is not None],
    )
    if chance and finite and sum(finite) / len(finite) < chance + _ABOVE_CHANCE * (1 - chance):
        yield (
            f"The baseline has hardly learnt: a constant answer scores {chance:.2f}. The verdict "
            "says little about a model that works."
        )
    starts = {result.initial_weights for result in scores.baseline}
    if starts == {None}:
        yield "No torch module was called, so seeding and pairing could not be checked."
    elif len(starts) == 1 < len(seeds):
        yield "Every seed began from the same weights, so the verdict is about those alone."
    if scores.baseline and all(_trained(r) is False for r in scores.baseline):
        yield "No run changed its model's weights, so the verdict is about inference alone."
    if isinstance(baseline.task, ExternalTask) and not baseline.task.direction and scores.baseline:
        if scores.lower_is_better:
            yield f"Lower was taken as better, for {scores.label!r}. Set task.direction."
        elif scores.metric == "score":
            yield "Higher was taken as better. Set task.direction."
    if any(isinstance(arm, LoopArm) and arm.train.tf32 for arm in (baseline, variant)):
        yield "TF32 was asked for. On a GPU its rounding is far coarser than most rewrites'."
    if any(isinstance(arm, LoopArm) and arm.train.deterministic for arm in (baseline, variant)):
        yield (
            "Deterministic mode was asked for. On a GPU it replaces bilinear resizing by other ops."
        )


def _contamination(scores: Scores) -> str | None:
    seeds = list(zip(scores.baseline, scores.variant, strict=True))
    if seeds and all(_trained(old) != _trained(new) and _unpaired(old, new) for old, new in seeds):
        return (
            "One arm trained, and the other began from other weights and did not: from its "
            "checkpoint?"
        )
    if len(seeds) >= OPENING_SEEDS and all(_unpaired(*both) and _resumed(*both) for both in seeds):
        return "The arms begin from different weights, and read files that runs write."
    clashes = defaultdict(set)
    results = sorted(scores.baseline + scores.variant, key=lambda result: result.started)
    for one, other in itertools.pairwise(results):
        if one.reads and other.reads and other.started < one.started + one.wall_seconds:
            for path in set(one.reads.reloaded) & set(other.reads.reloaded):
                clashes[path].add(other.seed)
    # Once may be a data set's first download.
    shared = [path for path, clashed in clashes.items() if len(clashed) > 1]
    return f"Runs at the same time each wrote and read back {shared[0]}." if shared else None


def _trained(result: Result) -> bool | None:
    return result.observed.trained if result.observed else None


def _unpaired(one: Result, other: Result) -> bool:
    return one.initial_weights != other.initial_weights


def _resumed(*results: Result) -> bool:
    return any(result.reads and result.reads.rewritten for result in results)


def _ignores_the_seed(results: list[Result]) -> bool:
    """Equal weights alone are no proof: a fine-tuning starts every seed from one checkpoint."""
    first = results[0]
    if first.initial_weights is None or any(
        r.initial_weights != first.initial_weights for r in results
    ):
        return False
    states = {result.observed and result.observed.random_state for result in results}
    return len(states) == 1 or all(_same_run(first, result) for result in results)


def _same_run(one: Result, other: Result) -> bool:
    assert one.observed and other.observed
    return (one.score, one.observed.ops, one.observed.final_weights) == (
        other.score,
        other.observed.ops,
        other.observed.final_weights,
    )


def _start(arm: Arm) -> object:
    assert isinstance(arm, LoopArm)
    return arm.model, arm.data, arm.train.stream, arm.train.ulp_noise
