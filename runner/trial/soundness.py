"""What a contest's results show to be wrong with the trial itself."""

from collections.abc import Iterator

from runner.analysis.errors import InputError
from runner.config.schema import Arm, ExternalArm, ExternalTask, LoopArm
from runner.record.results import Result
from runner.trial.contests import idle_rewrite
from runner.trial.scores import Scores

_ABOVE_CHANCE = 0.05
OPENING_SEEDS = 2
"""Seeds of a script or function that run, and are examined, before the rest are launched."""


def refuse_unsound(scores: Scores) -> None:
    """Raise where a verdict on the user's own code would look confident and mean nothing."""
    pair = scores.contest.pair
    if not isinstance(pair.variant, ExternalArm):
        return
    for arm, results in ((pair.baseline, scores.baseline), (pair.variant, scores.variant)):
        if results and (reason := idle_rewrite(arm, results[0])):
            raise InputError(reason)
        if len(results) >= OPENING_SEEDS and _ignores_the_seed(results):
            raise InputError(
                f"The {arm.task.name} fixes its own seed: seeds {results[0].seed} and "
                f"{results[1].seed} began from the same weights, or gave the very same result. "
                "Pass the seed, as in task.args='--seed {seed}', or remove the fixed one."
            )
    if len(metrics := {result.metric for result in scores.baseline + scores.variant}) > 1:
        raise InputError(f"The runs give different scores ({sorted(metrics)}). Set task.metric.")
    same = all(map(_same_run, scores.baseline, scores.variant))
    if (
        same
        and len(scores.variant) >= OPENING_SEEDS
        and _same_rewrites(pair.baseline, pair.variant)
    ):
        raise InputError(
            f"variant={pair.variant.variant.name} changes nothing: it ran the same ops as "
            f"{pair.baseline.variant.name} and got the same scores, so it would be reported as "
            f"harmless. Check that the script acts on its args ({pair.variant.variant.args})."
        )


def caveats(scores: Scores) -> Iterator[str]:
    """Warnings to stand beside the verdict."""
    baseline, variant = scores.contest.pair.baseline, scores.contest.pair.variant
    for result in scores.baseline + scores.variant:
        yield from result.warnings
    meant_to_differ = isinstance(baseline, LoopArm) and _start(baseline) != _start(variant)
    pairs = list(zip(scores.baseline, scores.variant, strict=True))
    unpaired = sum(old.initial_weights != new.initial_weights for old, new in pairs)
    if unpaired and not meant_to_differ and not scores.contest.pair.inference:
        yield (
            f"Pairing failed: on {unpaired} of {len(pairs)} seeds the arms began from different "
            "weights. The interval holds, but is wider than it need be."
        )
    chance, finite = (
        scores.contest.checked.chance,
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
    elif len(starts) == 1 < len(pairs):
        yield "Every seed began from the same weights, so the verdict is about those alone."
    if isinstance(baseline.task, ExternalTask) and not baseline.task.direction:
        if scores.lower_is_better:
            yield f"Lower {scores.metric} was taken as better, by its name. Set task.direction."
    if any(isinstance(arm, LoopArm) and arm.train.tf32 for arm in (baseline, variant)):
        yield "TF32 was asked for. On a GPU its rounding is far coarser than most rewrites'."
    if any(isinstance(arm, LoopArm) and arm.train.deterministic for arm in (baseline, variant)):
        yield (
            "Deterministic mode was asked for. On a GPU it replaces bilinear resizing by other ops."
        )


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


def _same_rewrites(one: Arm, other: Arm) -> bool:
    return one.variant.rewrites == other.variant.rewrites


def _start(arm: Arm) -> object:
    assert isinstance(arm, LoopArm)
    return arm.model, arm.data, arm.train.stream, arm.train.ulp_noise
