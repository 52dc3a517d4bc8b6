"""What the runs of a command or function show to be wrong with the trial itself."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from runner.analysis.coverage import Coverage
from runner.analysis.errors import InputError, listed
from runner.analysis.report import task_notes
from runner.analysis.report.run_notes import worded
from runner.analysis.statistics.direction import is_accuracy
from runner.instrument.spec import ITEMS_KEPT, trains_its_model
from runner.store.results import Result, Status
from runner.tasks.command.details import Observed, observed
from runner.tasks.interface import (
    CompilesOtherwiseError,
    ContaminatedError,
    PairedRuns,
    TrainsNothingError,
)

OPENING_SEEDS = 2
_KERNEL_NOISE = 0.05
"""Gaps below this share of the seeds' own difference, between equal ops, are the kernels' noise."""
_NEAR_CHANCE, _POINTS_TO_JUDGE, _SMALL_FALL = 1.1, 20, 0.02


def evaluation_refusal(runs: PairedRuns, same_command: bool) -> InputError | None:
    for old, new in zip(runs.baseline, runs.variant, strict=True):
        if observed(old).steps and observed(old).trained:
            return trains_its_model()
        unchanged = new.outputs is None or new.outputs.identical
        if unchanged and (how := _same_code(runs, same_command)):
            return _changes_nothing(runs, how)
    return None


def idle_runtime(runs: PairedRuns) -> InputError | None:
    for arm, results in zip(runs.arms, (runs.baseline, runs.variant), strict=True):
        if arm.variant.runtime and any(result.initial_weights is None for result in results):
            return InputError(
                arm.explain("the code called no torch module, so the runtime never ran.")
            )
    return None


def refusal(runs: PairedRuns, fixed_seed: str, same_command: bool) -> InputError | None:
    """With `same_command`, the arms can differ only through the files that they read."""
    if reason := _contamination(runs):
        return ContaminatedError(
            f"{reason} Give each run its own folder, with {{run_dir}} in the arguments or a "
            "temporary folder, and remove what runs have left."
        )
    for results in (runs.baseline, runs.variant) if len(runs.variant) >= OPENING_SEEDS else ():
        same_draws = len({observed(result).random_state for result in results}) == 1
        if all(_is_idle(result) for result in results) and (
            _ignores_the_seed(results) or _only_reorders(results)
        ):
            return TrainsNothingError(
                "The code trains nothing, and its seeds change neither the weights nor the items."
            )
        if _ignores_the_seed(results) and (same_draws or not _only_reorders(results)):
            return InputError(fixed_seed)
        if _only_reorders(results):
            return InputError(
                "Every seed ends on the same weights and evaluates the same items, so the seeds "
                "are no evidence: reordering a test set does not make a new one."
            )
    if len(runs.variant) >= OPENING_SEEDS and (how := _same_code(runs, same_command)):
        return _changes_nothing(runs, how)
    return None


def _changes_nothing(runs: PairedRuns, how: str) -> InputError:
    baseline, variant = (arm.variant.name for arm in runs.arms)
    return InputError(
        f"{variant} had no effect, so there is nothing to compare with {baseline}: both arms "
        f"{how}. Check that the script uses its arguments, imports the changed files and takes the "
        "changed path. If no effect is what you want to show, use seedtrial diff --require "
        "identical."
    )


def compiles_otherwise(runs: PairedRuns) -> InputError | None:
    for old, new in zip(runs.baseline, runs.variant, strict=True):
        if (
            observed(old).compile_calls != observed(new).compile_calls
            and not runs.arms[1].needs.compiles
        ):
            return CompilesOtherwiseError("The arms differ in their calls of torch.compile.")
    return None


def other_packages(runs: PairedRuns) -> dict[str, tuple[str, str]]:
    old, new = (observed(arm[0]).packages if arm else {} for arm in (runs.baseline, runs.variant))
    return {name: (old[name], new[name]) for name in old if new.get(name, old[name]) != old[name]}


def trains_alike(runs: PairedRuns) -> bool:
    """Arms that differ by a rewrite are left to their seeds, as many as were asked for."""
    seeds = list(zip(runs.baseline, runs.variant, strict=True))
    return (
        len(seeds) >= OPENING_SEEDS
        and _have_the_same_rewrites(runs)
        and (_ran_other_code(runs) or not _same_ops(runs))
        and all(observed(old).trained and old.score is not None for old, _ in seeds)
        and all(_same_result(old, new) for old, new in seeds)
    )


def _ran_other_code(runs: PairedRuns) -> bool:
    """A condition counts only if it was rewritten, and no new line was left out for it."""
    for old, new in _traced(runs):
        both = old.lines_run | new.lines_run
        if any(both[key] for key in old.lines_run.keys() ^ new.lines_run.keys()):
            return True
        rewritten = old.lines_run.keys() - new.lines_run.keys() - new.lines_skipped.keys()
        if rewritten and not new_lines_skipped(runs):
            return True
    return bool(other_packages(runs))


def new_lines_skipped(runs: PairedRuns) -> str | None:
    places = [
        place
        for old, new in _traced(runs)[:1]
        for key, place in new.lines_skipped.items()
        if place and key not in old.lines_run and key not in old.lines_skipped
    ]
    return f"new lines that were not seen to run ({listed(places, 5)})" if places else None


def _traced(runs: PairedRuns) -> list[tuple[Observed, Observed]]:
    seeds = zip(map(observed, runs.baseline), map(observed, runs.variant), strict=True)
    return [(old, new) for old, new in seeds if old.lines_run and new.lines_run]


def _is_idle(result: Result) -> bool:
    seen = observed(result)
    return result.initial_weights is not None and not (seen.trained or seen.steps)


def doubt(runs: PairedRuns) -> str | None:
    if runs.variant and _same_ops(runs) and _kernels_are_noisy(runs) and not _ran_other_code(runs):
        return (
            "The arms ran the same ops as far as could be seen, on kernels that do not repeat bit "
            "for bit. So nothing shows that the change was in force, and it is not called harmless."
        )
    return None


def warnings(runs: PairedRuns) -> Iterator[str]:
    is_deployed = any(result.outputs for result in runs.variant)
    if runs.baseline and not is_deployed and all(r.initial_weights is None for r in runs.baseline):
        yield "No torch module was called, so seeding and pairing could not be checked."
    for result in (*runs.baseline[:1], *runs.variant[:1]):
        if (used := observed(result).torch) not in (None, result.identity.environment["torch"]):
            yield worded("another_torch", used, result.identity.environment["torch"])
    if runs.baseline and not runs.arms[0].mode.is_evaluation:
        if all(observed(result).trained is False for result in runs.baseline):
            yield (
                "No run changed its model's weights, so the verdict is about inference alone. For "
                "a trained model, see seedtrial evaluate."
            )
        else:
            yield from filter(None, [_learnt_nothing(runs.baseline)])


def _learnt_nothing(baseline: Sequence[Result]) -> str | None:
    scores = [result.score for result in baseline if result.score is not None]
    classes = observed(baseline[0]).classes or 0
    if scores and classes > 1 and is_accuracy(baseline[0].metric):
        share = fmean(scores) / (100 if max(scores) > 1 else 1)
        if share < _NEAR_CHANCE / classes:
            return task_notes.as_good_as_guessing(baseline[0].metric, fmean(scores), classes)
    curves = [[loss for _, loss in r.curve] for r in baseline if len(r.curve) >= _POINTS_TO_JUDGE]
    if curves:
        first = fmean(curve[0] for curve in curves)
        last = fmean(loss for curve in curves for loss in curve[-len(curve) // 4 :])
        if last >= first - _SMALL_FALL * abs(first):
            return task_notes.loss_did_not_fall(first, last)
    return None


def coverage(runs: PairedRuns) -> Coverage:
    results = runs.baseline + runs.variant
    if not results:
        return Coverage()
    processes = min(result.usage.processes if result.usage else 0 for result in results)
    covered = (f"{processes} processes of each run",) if processes > 1 else ()
    loaded = {name for r in results for name in observed(r).changed_files_loaded}
    read = {path for result in runs.variant if result.reads for path in result.reads.files}
    changed = {n: p for r in runs.variant for n, p in observed(r).changed_python_files.items()}
    left_out = [new_lines_skipped(runs)]
    if idle := [name for name, path in changed.items() if name not in loaded and path not in read]:
        left_out.append(f"the changes to {listed(idle, 8)}, which no run loaded")
    return Coverage(covered, tuple(filter(None, left_out)))


def _contamination(runs: PairedRuns) -> str | None:
    seeds = list(zip(runs.baseline, runs.variant, strict=True))
    if seeds and all(old.initial_weights != new.initial_weights for old, new in seeds):
        if all(observed(old).trained != observed(new).trained for old, new in seeds):
            return (
                "One arm trained, and the other began from other weights and did not: from its "
                "checkpoint?"
            )
    return None


def _ignores_the_seed(results: Sequence[Result]) -> bool:
    """Equal weights alone are no proof: a fine-tuning starts every seed from one checkpoint."""
    starts = {result.initial_weights for result in results}
    if None in starts or len(starts) > 1:
        return False
    seen = [observed(result) for result in results]
    if len({(one.start, one.random_state) for one in seen}) == 1:
        return True
    return all(_same_result(results[0], result) for result in results)


def _only_reorders(results: Sequence[Result]) -> bool:
    first, second = (observed(result) for result in results[:2])
    if not first.final_weights or first.final_weights != second.final_weights:
        return False
    if first.diverged or (first.steps and not first.trained):  # it trains something else
        return False
    least = sorted({*first.items, *second.items})[:ITEMS_KEPT]
    return 2 * len(set(least) & set(first.items) & set(second.items)) >= len(least)


def _same_code(runs: PairedRuns, same_command: bool) -> str | None:
    if not _same_ops(runs) or _ran_other_code(runs):
        return None
    seeds = list(zip(runs.baseline, runs.variant, strict=True))
    if all(_same_result(old, new) for old, new in seeds):
        return "ran the same ops and got the same scores"
    if same_command and all(observed(old).ops for old, _ in seeds):
        if not runs.arms[0].needs.source and all(_read_the_same(*seed) for seed in seeds):
            return "loaded the same source and ran the same ops"
        loaded = (observed(result).changed_files_loaded for seed in seeds for result in seed)
        if runs.arms[0].needs.source and not any(loaded):
            return "loaded none of the changed files, and ran the same ops"
    scores = [(a.score, b.score) for a, b in seeds if a.score is not None and b.score is not None]
    if len(scores) >= OPENING_SEEDS and _kernels_are_noisy(runs):
        spread = max(old for old, _ in scores) - min(old for old, _ in scores)
        if all(abs(new - old) <= _KERNEL_NOISE * spread for old, new in scores):
            return "ran the same ops, and their scores differ only by non-deterministic kernels"
    return None


def _same_ops(runs: PairedRuns) -> bool:
    """A rewrite or a runtime proves itself by running. Other changes must show in the ops."""
    return _have_the_same_rewrites(runs) and all(
        (old.initial_weights, observed(old).ops, old.status)
        == (new.initial_weights, observed(new).ops, new.status)
        for old, new in zip(runs.baseline, runs.variant, strict=True)
    )


def _have_the_same_rewrites(runs: PairedRuns) -> bool:
    baseline, variant = (arm.variant for arm in runs.arms)
    return (baseline.rewrites, baseline.runtime) == (variant.rewrites, variant.runtime)


def _kernels_are_noisy(runs: PairedRuns) -> bool:
    """Given equal ops on equal batches."""
    return any(
        observed(old).early_weights != observed(new).early_weights
        for old, new in zip(runs.baseline, runs.variant, strict=True)
    )


def _read_the_same(old: Result, new: Result) -> bool:
    if old.reads is None or new.reads is None:
        return False
    return set(old.reads.files.values()) - {None} == set(new.reads.files.values()) - {None}


def _same_result(one: Result, other: Result) -> bool:
    old, new = observed(one), observed(other)
    if Status.DIVERGED in (one.status, other.status) and one.seed != other.seed:
        return False
    return (one.score, old.final_weights) == (other.score, new.final_weights)
