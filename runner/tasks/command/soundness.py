"""What the runs of a script or function show to be wrong with the trial itself."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from runner.analysis.errors import InputError
from runner.store.results import Result
from runner.tasks.command.details import observed
from runner.tasks.interface import ContaminatedError, PairedRuns

OPENING_SEEDS = 2


def refusal(runs: PairedRuns) -> InputError | None:
    baseline, variant = runs.arms
    for results in (runs.baseline, runs.variant):
        if len(results) >= OPENING_SEEDS and _ignores_the_seed(results):
            return InputError(
                f"The {baseline.task.name} fixes its own seed: seeds {results[0].seed} and "
                f"{results[1].seed} began from the same weights, or gave the very same result. "
                "Pass the seed, as in task.args='--seed {seed}', or remove the fixed one."
            )
    if reason := _contamination(runs):
        return ContaminatedError(
            f"{reason} Give each run its own folder, with {{run_dir}} in task.args or a temporary "
            "folder, and remove the checkpoints that are there."
        )
    if (
        len(runs.variant) >= OPENING_SEEDS
        and baseline.variant.rewrites == variant.variant.rewrites
        and all(map(_same_run, runs.baseline, runs.variant))
    ):
        return InputError(
            f"variant={variant.variant.name} changes nothing: it ran the same ops as "
            f"{baseline.variant.name} and got the same scores, so it would be reported as "
            f"harmless. Check that the script acts on its args ({variant.shown()['variant.args']})."
        )
    return None


def warnings(runs: PairedRuns) -> Iterator[str]:
    if runs.baseline and all(result.initial_weights is None for result in runs.baseline):
        yield "No torch module was called, so seeding and pairing could not be checked."
    if runs.baseline and all(observed(result).trained is False for result in runs.baseline):
        yield "No run changed its model's weights, so the verdict is about inference alone."


def _contamination(runs: PairedRuns) -> str | None:
    seeds = list(zip(runs.baseline, runs.variant, strict=True))
    if seeds and all(old.initial_weights != new.initial_weights for old, new in seeds):
        if all(observed(old).trained != observed(new).trained for old, new in seeds):
            return (
                "One arm trained, and the other began from other weights and did not: from its "
                "checkpoint?"
            )
        resumed = all(any(r.reads and r.reads.rewritten for r in both) for both in seeds)
        if resumed and len(seeds) >= OPENING_SEEDS:
            return "The arms begin from different weights, and read files that runs write."
    clashes = defaultdict(set)
    results = sorted(runs.baseline + runs.variant, key=lambda result: result.started)
    for one, other in itertools.pairwise(results):
        if one.reads and other.reads and other.started < one.started + one.wall_seconds:
            for path in set(one.reads.reloaded) & set(other.reads.reloaded):
                clashes[path].add(other.seed)
    # Once may be a data set's first download.
    shared = [path for path, clashed in clashes.items() if len(clashed) > 1]
    return f"Runs at the same time each wrote and read back {shared[0]}." if shared else None


def _ignores_the_seed(results: list[Result]) -> bool:
    """Equal weights alone are no proof: a fine-tuning starts every seed from one checkpoint."""
    starts = {result.initial_weights for result in results}
    if None in starts or len(starts) > 1:
        return False
    states = {observed(result).random_state for result in results}
    return len(states) == 1 or all(_same_run(results[0], result) for result in results)


def _same_run(one: Result, other: Result) -> bool:
    old, new = observed(one), observed(other)
    return (one.score, old.ops, old.final_weights) == (other.score, new.ops, new.final_weights)
