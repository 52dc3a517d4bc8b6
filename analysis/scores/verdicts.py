"""From scores that were read to findings."""

import math
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

import numpy as np

from ..errors import InputError, listed, suggest
from ..report.findings import Evidence, Findings, ScoreRow
from ..statistics.compare import judge
from ..statistics.comparison import Labels
from ..statistics.design import Design
from ..statistics.direction import usual_direction
from ..statistics.rule import MIN_SEEDS, Floats
from ..statistics.stopping import looks
from .layout import Group, Reading, Score
from .table import word

MAX_COMPARISONS = 500
_BASELINES = ("baseline", "base", "control", "reference", "ref", "original", "before", "old")
Arms = dict[str, list[Score]]


@dataclass(frozen=True)
class Question:
    baseline: str | None = None
    variants: Sequence[str] = ()
    margin: float | None = None
    alpha: float = 0.05
    paired: bool | None = None
    lower_is_better: bool | None = None


def findings_for(reading: Reading, question: Question, command: str) -> Findings:
    said = dict.fromkeys(reading.sentences)
    grouped = [(group, _arms(group)) for group in reading.groups]
    names = list(dict.fromkeys(name for _, arms in grouped for name in arms))
    baseline = _baseline(names, question.baseline, said)
    variants = [_named(name, names, "--variant") for name in question.variants]
    if baseline in variants:
        raise InputError(f"{baseline} is both the baseline and a variant. Pass --baseline.")
    for group, arms in grouped:
        for name in variants or names:
            if name not in arms and name != baseline and not group.ours:
                said[f"{name} has no scores at all for {', '.join(group.settings.values())}."] = (
                    None
                )
                if variants or len(arms) == 1:  # its runs may all have died
                    arms[name] = [replace(s, arm=name, value=None) for s in arms.get(baseline, [])]
    pairs = [
        (group, arms, name)
        for group, arms in grouped
        for name in dict.fromkeys(variants or arms)
        if name in arms and name != baseline
    ]
    if not 0 < len(pairs) <= MAX_COMPARISONS:
        raise InputError(
            f"There are {len(pairs)} arms to compare with {baseline}; it takes 1 to "
            f"{MAX_COMPARISONS}. Check which column names the arm, with --arm-column."
        )
    evidence, rows = [], {}
    for group, arms, name in pairs:
        if baseline not in arms:
            raise InputError(f"{group.settings} has scores for {name}, but none for {baseline}.")
        design = Design(
            margin=question.margin,
            alpha=question.alpha,
            comparisons=len(pairs),
            lower_is_better=_direction(group, [baseline, name], question, said),
        )
        evidence.append(_evidence(group, arms[baseline], arms[name], design, question.paired, said))
        for arm in (baseline, name):
            rows[id(group), arm] = list(_rows(group, arms[arm], design))
    return Findings(
        evidence, [r for part in rows.values() for r in part], command, reading=list(said)
    )


def _arms(group: Group) -> Arms:
    """Names that differ only in letter case are one arm."""
    arms: Arms = {}
    spelt: dict[str, str] = {}
    for score in group.scores:
        name = spelt.setdefault(unicodedata.normalize("NFKC", score.arm).casefold(), score.arm)
        arms.setdefault(name, []).append(replace(score, arm=name))
    for name, scores in arms.items():
        others = [other for other in arms if len(arms[other]) >= MIN_SEEDS and other in name]
        if len(scores) == 1 and others:
            raise InputError(f"Only {scores[0].place} has the arm {name!r}. Is it {others[0]!r}?")
    return arms


def _baseline(names: Sequence[str], given: str | None, said: dict[str, None]) -> str:
    if given:
        return _named(given, names, "--baseline")
    usual = [name for usual in _BASELINES for name in names if word(name) == usual]
    usual += [name for name in names if "baseline" in word(name)]
    if not usual:
        said[f"{names[0]} comes first, so it is the baseline. Pass --baseline for another."] = None
    return (usual or names)[0]


def _named(given: str, names: Sequence[str], flag: str) -> str:
    for name in names:
        if word(name) == word(given):
            return name
    raise InputError(f"{flag} {given}: there is no such arm. {suggest(given, names)}")


def _direction(
    group: Group, arms: Sequence[str], question: Question, said: dict[str, None]
) -> bool:
    for stated in (question.lower_is_better, group.lower_is_better):
        if stated is not None:
            return stated
    names = arms if group.metric == "score" else [group.metric]
    lower = all(usual_direction(name) == "min" for name in names)
    if lower:
        said[
            f"By its name, lower is better for {' and '.join(names)}. If not, pass "
            "--higher-is-better."
        ] = None
    else:
        said[f"Higher is better for {group.metric}. If not, pass --lower-is-better."] = None
    return lower


def _evidence(
    group: Group,
    baseline: list[Score],
    variant: list[Score],
    design: Design,
    paired: bool | None,
    said: dict[str, None],
) -> Evidence:
    task = next((value for key, value in group.settings.items() if word(key) == "task"), None)
    settings = {key: value for key, value in group.settings.items() if word(key) != "task"}
    labels = Labels(
        baseline[0].arm, variant[0].arm, group.metric, task or None, None, settings, tuple(settings)
    )
    keyed = _pairing(baseline, variant, paired, said)
    warnings = []
    if keyed:
        old, new = keyed
        seeds = list(new if group.max_seeds else old | new)  # the baseline outlasts an early stop
        both = [s for s in seeds if old.get(s) is not None and new.get(s) is not None]
        arms = [[old[seed] for seed in both], [new[seed] for seed in both]]
        missing = sum(arm.get(seed) is None for seed in seeds for arm in keyed)
        if alone := [seed for seed in seeds if old.get(seed) is None or new.get(seed) is None]:
            warnings.append(
                f"These seeds lack a score in one arm, and are left out: {listed(alone, 20)}."
            )
    else:
        both = []
        arms = [[s.value for s in arm if s.value is not None] for arm in (baseline, variant)]
        missing = len(baseline) + len(variant) - sum(map(len, arms))
    if group.max_seeds and keyed:
        taken = looks(group.max_seeds, design.alpha / design.comparisons)
        look = next((look for look in taken if look.seeds >= len(seeds)), taken[-1])
        design = replace(
            design, look=look, max_seeds=group.max_seeds, stopped_early=look != taken[-1]
        )
    design = replace(design, paired=bool(keyed), missing_runs=missing)
    old_scores, new_scores = (np.array(arm, float) for arm in arms)
    design = replace(design, precision=max(map(_hiding_unit, (old_scores, new_scores))))
    comparison = judge(old_scores, new_scores, design, labels)
    comparison = replace(comparison, warnings=(*comparison.warnings, *warnings))
    return Evidence(comparison, design, both, old_scores, new_scores)


def _hiding_unit(scores: Floats) -> float:
    """The unit of the last digit, if the scores vary too little for rounding to average out."""
    finite = scores[np.isfinite(scores)].tolist()
    digits = (Decimal(repr(score)).normalize().as_tuple().exponent for score in finite)
    unit = 10.0 ** min((int(exponent) for exponent in digits), default=-300)
    return min(unit, 1) if finite and np.std(finite) < min(unit, 1) / 2 else 0.0


def _pairing(
    baseline: list[Score], variant: list[Score], paired: bool | None, said: dict[str, None]
) -> tuple[dict[str, float | None], dict[str, float | None]] | None:
    """Each arm's scores by what pairs them, or None where they are not paired."""
    if baseline[0].seed is not None:
        old, new = (_keyed(arm, [str(s.seed) for s in arm], "seed") for arm in (baseline, variant))
        if paired is False:
            said["The arms are taken as unpaired, as asked."] = None
            return None
        if any(old[seed] is not None and new[seed] is not None for seed in old.keys() & new.keys()):
            said["Scores are paired by seed."] = None
            return old, new
        if paired:
            raise InputError("--paired: the arms have no seed in common. Leave the flag out.")
        said["The arms have no seed in common, so they are unpaired."] = None
        return None
    if not paired:
        said[
            "There is no seed column, so the arms are unpaired. If the runs do match, pass "
            "--seed-column or --paired."
        ] = None
        return None
    numbers = [{score.counter for score in arm} for arm in (baseline, variant)]
    if numbers[0] & numbers[1] - {None, ""}:
        said["Scores are paired by their run's number, as asked."] = None
        old, new = (
            _keyed(arm, [str(s.counter) for s in arm], "run") for arm in (baseline, variant)
        )
        return old, new
    if len(baseline) != len(variant):
        raise InputError(
            f"--paired: with no seed column rows are paired in order, but {baseline[0].arm} has "
            f"{len(baseline)} and {variant[0].arm} has {len(variant)}."
        )
    said["Scores are paired by their order, as asked."] = None
    positions = [str(n) for n in range(len(baseline))]
    return _keyed(baseline, positions, "row"), _keyed(variant, positions, "row")


def _keyed(arm: Sequence[Score], keys: Sequence[str], noun: str) -> dict[str, float | None]:
    found: dict[str, Score] = {}
    for key, score in zip(keys, arm, strict=True):
        earlier = found.get(key)
        if earlier and earlier.value is not None and score.value is not None:
            raise InputError(
                f"{score.arm} has {noun} {key} twice, in {earlier.place} and {score.place}. Keep "
                "one, or name what tells them apart with --by."
            )
        if not earlier or earlier.value is None:  # a crash that was run again
            found[key] = score
    return {key: score.value for key, score in found.items()}


def _rows(group: Group, arm: Sequence[Score], design: Design) -> Iterator[ScoreRow]:
    swept = {
        key: value for key, value in group.settings.items() if word(key) not in ("task", "metric")
    }
    for number, score in enumerate(arm):
        finite = score.value is not None and math.isfinite(score.value)
        yield ScoreRow(
            task=next((v for key, v in group.settings.items() if word(key) == "task"), ""),
            variant=score.arm,
            seed=score.seed or f"{score.arm} {number}",  # so that nothing pairs them by accident
            status="finished" if finite else "missing" if score.value is None else "diverged",
            score=score.value if finite else None,
            metric=group.metric,
            lower_is_better=design.lower_is_better,
            swept=swept,
            max_seeds=group.max_seeds,
        )
