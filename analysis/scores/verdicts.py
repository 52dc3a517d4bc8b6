"""From scores that were read to findings."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd

from ..errors import InputError, listed
from ..report.findings import Evidence, Findings, ScoreRow
from ..statistics.compare import judge
from ..statistics.design import Design
from ..statistics.interval import MIN_SEEDS
from ..statistics.rows import Floats
from ..statistics.rule import MIN_SEEDS_LARGE_GAP
from ..statistics.stopping import looks
from ..tables.table import bare
from .columns import is_named_setting
from .layout import Group, Reading, Score
from .question import Question, Said, each_comparison, labels_for

Arms = dict[str, list[Score]]
Keyed = dict[str, float | None]


def findings_for(reading: Reading, question: Question, command: str) -> Findings:
    said = dict.fromkeys(reading.sentences)
    grouped = [(group, _arms(group)) for group in reading.groups]
    names = list(dict.fromkeys(name for _, arms in grouped for name in arms))
    baseline, variants = question.arms_among(names, said, any_order=reading.arms_from_names)
    for group, arms in grouped:
        for name in variants or names:
            if name not in arms and name != baseline and not group.ours:
                where = ", ".join(group.settings.values())
                said[f"{name} has no scores at all for {where}."] = None
                if variants or len(arms) == 1:  # its runs may all have died
                    arms[name] = [s._replace(arm=name, value=None) for s in arms.get(baseline, [])]
    pairs = [
        (group, arms, name)
        for group, arms in grouped
        for name in dict.fromkeys(variants or arms)
        if name in arms and name != baseline
    ]
    evidence, rows = [], {}
    for group, arms, name in each_comparison(pairs, baseline):
        if baseline not in arms:
            raise InputError(f"{group.settings} has scores for {name}, but none for {baseline}.")
        design = question.design(
            len(pairs), group.metric, [baseline, name], said, group.lower_is_better
        )
        evidence.append(_evidence(group, arms[baseline], arms[name], design, question.paired, said))
        for arm in (baseline, name):
            if (id(group), arm) not in rows:
                rows[id(group), arm] = list(_rows(group, arms[arm], design))
    return Findings(
        evidence, [r for part in rows.values() for r in part], command, reading=list(said)
    )


def _arms(group: Group) -> Arms:
    """Names that differ only in letter case are one arm."""
    arms: Arms = {}
    first: dict[str, str] = {}
    spelt = {
        arm: first.setdefault(unicodedata.normalize("NFKC", arm).casefold(), arm)
        for arm in dict.fromkeys(score.arm for score in group.scores)
    }
    for score in group.scores:
        name = spelt[score.arm]
        arms.setdefault(name, []).append(score if name == score.arm else score._replace(arm=name))
    for name, scores in arms.items():
        if len(scores) > 1:
            continue
        others = [other for other in arms if len(arms[other]) >= MIN_SEEDS and other in name]
        if any(len(name) - len(other) < 2 for other in others):
            raise InputError(f"Only {scores[0].place} has the arm {name!r}. Is it {others[0]!r}?")
    return arms


def _evidence(
    group: Group,
    baseline: list[Score],
    variant: list[Score],
    design: Design,
    paired: bool | None,
    said: Said,
) -> Evidence:
    labels = labels_for(baseline[0].arm, variant[0].arm, group.metric, group.settings)
    keyed = _pairing(baseline, variant, paired, said)
    fewer, more = sorted(sum(s.value is not None for s in arm) for arm in (baseline, variant))
    lopsided = 0 < fewer < MIN_SEEDS <= more and not group.ours
    if keyed and lopsided and not paired and (design.margin is None or fewer < MIN_SEEDS_LARGE_GAP):
        note = f"{labels.variant} is taken as unpaired: so few pairs say less than all the runs do."
        said[note] = None
        keyed = None
    elif keyed and baseline[0].seed is not None:
        said["Scores are paired by seed."] = None
    warnings = [*_uneven_ends([*baseline, *variant]), *_other_changes(group, baseline, variant)]
    if keyed:
        old, new = keyed
        seeds = list(new if group.max_seeds else old | new)  # the baseline outlasts an early stop
        seeds = [seed for seed in seeds if seed]
        both = [s for s in seeds if old.get(s) is not None and new.get(s) is not None]
        arms = [[old[seed] for seed in both], [new[seed] for seed in both]]
        unplanned = 0.0 if lopsided else None  # an arm that is meant to have few runs
        missing = sum(arm.get(seed, unplanned) is None for seed in seeds for arm in keyed)
        missing = max(missing, sum(score.seed == "" for score in (*baseline, *variant)))
        if alone := [seed for seed in seeds if old.get(seed) is None or new.get(seed) is None]:
            warnings.append(
                f"These seeds lack a score in one arm, and are left out: {listed(alone, 20)}."
            )
        if old.keys() - new.keys() and new.keys() - old.keys():
            means = [np.mean([v for v in arm.values() if v is not None]) for arm in keyed]
            warnings.append(
                f"The arms were run on different seeds, and share {len(both)}. Over all their runs "
                f"the gap is {means[1] - means[0]:+.2g}. To compare all of them, pass --unpaired."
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
    caveats = tuple(_mixed_settings(group, [baseline, variant]))
    if caveats and design.margin is None:
        design = replace(design, doubt="A spread across settings is no default margin: set margin.")
    shorter = tuple(_shorter_arm(baseline, variant)) if group.from_logs else ()
    if shorter:
        doubt = "Runs may have been cut short. If they were not, compare a table of final scores."
        design = replace(design, doubt=doubt)
    comparison = judge(old_scores, new_scores, design, labels)
    comparison = replace(
        comparison,
        caveats=(*caveats, *shorter),
        guards=(*comparison.guards, *(["mixed_settings"] if caveats else [])),
        warnings=(*comparison.warnings, *warnings),
    )
    return Evidence(comparison, design, both, old_scores, new_scores)


def _values(arm: Sequence[Score], setting: int) -> set[str]:
    return {score.settings[setting] for score in arm if score.value is not None}


def _other_changes(group: Group, old: Sequence[Score], new: Sequence[Score]) -> Iterator[str]:
    changed = []
    for n, name in enumerate(group.other_settings):
        before, after = _values(old, n), _values(new, n)
        if len(before) == len(after) == 1 and before != after and is_named_setting(name):
            changed.append(f"{name} ({min(before) or 'unset'} to {min(after) or 'unset'})")
    if changed:
        yield f"The arms differ in {listed(changed, 8)}. The gap is that of all changes together."


def _mixed_settings(group: Group, arms: Sequence[Sequence[Score]]) -> Iterator[str]:
    mixed = [
        name
        for n, name in enumerate(group.other_settings)
        if any(len(_values(arm, n)) > 1 for arm in arms)
    ]
    if mixed:
        yield (
            f"But the runs of one arm differ in {listed(mixed, 8)}, so their spread is not seed "
            "noise, and those settings may explain the gap. Keep them apart with --by."
        )


def _uneven_ends(scores: Sequence[Score]) -> Iterator[str]:
    ends = Counter(s.ended_at for s in scores if s.ended_at and s.value is not None)
    if len(ends) > 1:
        where = listed([f"{count} at {end}" for end, count in ends.most_common()], 4)
        yield f"The runs ended at different points ({where}). Leave out any that was cut short."


def _shorter_arm(*arms: Sequence[Score]) -> Iterator[str]:
    """Early stopping ends runs at scattered points, and seldom all of one arm's first."""
    ends = [
        [s.ended_at.split()[-1] for s in arm if s.ended_at and s.value is not None] for arm in arms
    ]
    one, other = (pd.Series(pd.to_numeric(own, errors="coerce")) for own in ends)
    for arm, sooner in zip(arms, (one.max() < other.min(), other.max() < one.min()), strict=True):
        if sooner:
            yield f"But every run of {arm[0].arm} ended sooner, which may explain the gap."


def _hiding_unit(scores: Floats) -> float:
    """The unit of the last digit, if the scores vary too little for rounding to average out."""
    finite, unit = scores[np.isfinite(scores)], 1.0
    spread = np.std(finite) if len(finite) else math.inf
    for score in finite.tolist():
        unit = min(unit, 10.0 ** int(Decimal(repr(score)).normalize().as_tuple().exponent))
        if spread >= unit / 2:
            break
    return unit if spread < unit / 2 else 0.0


def _pairing(
    baseline: list[Score], variant: list[Score], paired: bool | None, said: Said
) -> tuple[Keyed, Keyed] | None:
    """Each arm's scores by what pairs them, or None where they are not paired."""
    if baseline[0].seed is not None:
        old, new = (_keyed(arm, [str(s.seed) for s in arm], "seed") for arm in (baseline, variant))
        if paired is False:
            said["The arms are taken as unpaired, as asked."] = None
            return None
        if any(old[seed] is not None and new[seed] is not None for seed in old.keys() & new.keys()):
            return old, new
        if paired:
            raise InputError("--paired: the arms have no seed in common. Leave the flag out.")
        said["The arms have no seed in common, so they are unpaired."] = None
        return None
    if not paired and len(baseline) == len(variant) == 1:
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


def _keyed(arm: Sequence[Score], keys: Sequence[str], noun: str) -> Keyed:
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
        key: value for key, value in group.settings.items() if bare(key) not in ("task", "metric")
    }
    task = next((value for key, value in group.settings.items() if bare(key) == "task"), "")
    for number, score in enumerate(arm):
        finite = score.value is not None and math.isfinite(score.value)
        yield ScoreRow(
            task=task,
            variant=score.arm,
            seed=score.seed or f"{score.arm} {number}",  # so that nothing pairs them by accident
            status="finished" if finite else "missing" if score.value is None else "diverged",
            score=score.value if finite else None,
            metric=group.metric,
            lower_is_better=design.lower_is_better,
            swept=swept,
            max_seeds=group.max_seeds,
        )
