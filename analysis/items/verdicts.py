"""From scores by item to findings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute
from numpy.typing import NDArray

from ..errors import InputError, listed
from ..report.findings import Evidence, Findings
from ..scores.question import Question, each_comparison, labels_for
from ..statistics.compare import judge
from ..statistics.comparison import Labels
from ..statistics.design import Design, Unit
from .reading import ArmItems, ItemReading, ItemSet


def findings_for_items(reading: ItemReading, question: Question, command: str) -> Findings:
    said = dict.fromkeys(reading.sentences)
    names = list(dict.fromkeys(name for found in reading.sets for name in found.arms))
    baseline, variants = question.arms_among(names, said)
    pairs = [(s, name) for s in reading.sets for name in variants or names if name != baseline]
    evidence = []
    for found, name in each_comparison(pairs, baseline):
        design = question.design(len(pairs), found.metric, [baseline, name], said)
        design = replace(design, unit=Unit.TEST_ITEM, statistic=found.statistic)
        labels = labels_for(baseline, name, found.metric, found.settings)
        evidence.append(evidence_for(found, design, labels))
    return Findings(evidence, [], command, reading=list(said))


def evidence_for(found: ItemSet, design: Design, labels: Labels) -> Evidence:
    either = next(iter(found.arms.values()))
    nothing = ArmItems(either.ids[:0], either.scores[:0], None, None, either.ids[:0])
    old, new = (found.arms.get(name, nothing) for name in (labels.baseline, labels.variant))
    if (
        isinstance(old.ids, pd.RangeIndex)
        and len(old.ids) != len(new.ids)
        and not len(old.blank) + len(new.blank)
    ):
        raise InputError(
            f"--paired: with no ids items are matched in order, but {labels.baseline} has "
            f"{len(old.ids)} and {labels.variant} has {len(new.ids)}."
        )
    in_old, in_new = _shared(old.ids, new.ids)
    ids = old.ids if len(in_old) == len(old.ids) else old.ids[in_old]
    if len(old.ids) and len(new.ids) and not len(ids):
        raise InputError(
            f"{labels.baseline} and {labels.variant} have no id in common: one begins with "
            f"{old.ids[0]} and the other with {new.ids[0]}. Name the column with --id-column."
        )
    for what, ours, theirs in (
        ("weight", old.weights, new.weights),
        ("content", old.contents, new.contents),
    ):
        if ours is None or theirs is None:
            continue
        differs = np.asarray(ours)[in_old] != np.asarray(theirs)[in_new]
        for position in np.flatnonzero(differs)[:1]:
            if what == "content" or np.isfinite(ours[in_old[position]]):
                raise InputError(
                    f"The item {ids[position]} has another {what} in {labels.variant} than in "
                    f"{labels.baseline}. Score both arms on the same items."
                )
    lacking = old.blank.append([new.blank, old.ids.delete(in_old), new.ids.delete(in_new)]).unique()
    weights = old.weights[in_old] if old.weights is not None and len(ids) else None
    design = replace(design, weights=weights, missing_runs=len(lacking))
    baseline, variant = old.scores[in_old], new.scores[in_new]
    comparison = judge(baseline, variant, design, labels)
    if len(lacking):
        named = listed([*map(str, lacking[:8]), *[""] * (len(lacking) - 8)], 8)
        comparison = comparison.warned(
            f"These items lack a score in an arm, and are left out: {named}."
        )
    return Evidence(comparison, design, cast(Sequence[str], ids), baseline, variant)


def _shared(old: pd.Index, new: pd.Index) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The places in each arm of the ids that both have, in the order of the first."""
    if old.equals(new):
        return np.arange(len(old)), np.arange(len(old))
    # pandas' get_indexer would make a Python string of every id.
    places = pyarrow.compute.index_in(pa.array(old), pa.array(new)).fill_null(-1).to_numpy()
    in_old = np.flatnonzero(places >= 0)
    return in_old, places[in_old]
