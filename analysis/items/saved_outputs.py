"""From two folders of saved outputs, and any labels, to findings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ..errors import InputError, listed
from ..outputs.error_tally import Tally
from ..outputs.predictions import predictors
from ..outputs.saved_arrays import SavedArray, SavedOutputs, holds_arrays, read_saved
from ..outputs.stored_output import StoredOutput
from ..report.findings import Evidence, Findings
from ..statistics.compare import judge, with_outputs
from ..statistics.comparison import Labels
from ..statistics.design import Design, Unit
from ..tables.formats import read_table
from ..tensors.distances import Array

_VALUES_AT_ONCE = 1 << 20
_LABEL_COLUMNS = (
    "label",
    "labels",
    "target",
    "class",
    "gold",
    "y",
    "y_true",
    "ground_truth",
    "score",
)


@dataclass(frozen=True)
class SavedLayout:
    labels: Path | None = None
    class_axis: int | str | None = None
    item_per_file: bool = False


def findings_for_outputs(
    paths: Sequence[Path], layout: SavedLayout, design: Design, command: str
) -> Findings:
    """The first path is the baseline's."""
    if len({path.resolve() for path in paths}) < max(len(paths), 2):
        raise InputError("Give a folder of saved outputs for each arm, and each only once.")
    for path in (path for path in paths if not holds_arrays(path)):
        raise InputError(f"{path} has no .npy, .npz or .safetensors file in it.")
    names = [path.stem if path.is_file() else path.resolve().name for path in paths]
    names = names if len(set(names)) == len(names) else list(map(str, paths))
    baseline, *variants = map(read_saved, paths)
    said: dict[str, None] = {f"The baseline is {paths[0]}.": None}
    design = replace(design, comparisons=len(variants))
    evidence = [
        _evidence(baseline, variant, layout, design, Labels(names[0], name, "accuracy"), said)
        for variant, name in zip(variants, names[1:], strict=True)
    ]
    return Findings(evidence, [], command, reading=list(said))


def _evidence(
    old: SavedOutputs,
    new: SavedOutputs,
    layout: SavedLayout,
    design: Design,
    labels: Labels,
    said: dict[str, None],
) -> Evidence:
    outputs = _shared(old, new, labels, said)
    _refuse_other_items(old, new, labels)
    for own, _ in outputs.values():
        if len(own) > 1:
            said[
                f"The {len(own)} files from {own[0].file} to {own[-1].file} are parts of one "
                "output."
            ] = None
    per_file = [layout.item_per_file or _are_vectors(arm) for arm in next(iter(outputs.values()))]
    truth = _truth(layout.labels, old.labels or new.labels)
    streams = [
        _items(own[arm], per_file=per_file[arm]) for own in outputs.values() for arm in (0, 1)
    ]
    tally, classes, ids, right = None, None, list[str](), []
    for chunk in _chunks(streams, list(outputs), labels):
        if tally is None:
            forms = {name: kept.values for name, kept in chunk[0][1].items()}
            axis = _channels_last(forms) if layout.class_axis is None else layout.class_axis
            tally, assumed = Tally(predictors(forms, {}, axis)[0]), layout.class_axis is None
            classes = next(
                (
                    forms[n].shape[p.axis]
                    for n, p in tally.predictors.items()
                    if p.kind == "largest"
                ),
                None,
            )
            said[_describe(forms, tally, per_file=per_file[0], assumed=assumed)] = None
        moves = tally.measure([(one, other) for _, one, other in chunk])
        for (item, *_), move in zip(chunk, moves, strict=True):
            tally.count(item, move)
            if truth is not None and len(ids) < len(truth):
                right.append(_right(move.predicted, truth[len(ids)], item, move.broken, classes))
            ids.append(item)
    if tally is None:
        raise InputError(f"{labels.baseline} has no items in it.")
    if truth is None:
        scores, design = np.empty((2, 0)), replace(design, unit=Unit.TEST_SET)
        said["With no labels there is no score. For a verdict, add --labels FILE."] = None
    elif len(truth) != len(ids):
        raise InputError(
            f"There are {len(truth)} labels for {len(ids)} items. If each file is one item, with "
            "no axis for the batch, pass --item-per-file."
        )
    else:
        *both, weights = np.array(right).T
        scores = np.array(both) / np.maximum(weights, 1)
        design = replace(design, unit=Unit.TEST_ITEM, weights=weights)
        said.update(dict.fromkeys(_about_the_labels(scores[0], weights)))
    changes = tally.changes()
    error = changes.error
    if layout.class_axis is None and error and error.kl is not None and not changes.changed:
        if error.kl < 1e-10 and error.relative > 1e-3:  # each supposed row moved as one
            note = "The classes seem to lie along another axis. Name it with --class-axis."
            changes = replace(changes, predictions=None, notes=(note, *changes.notes))
    if changes.broken:
        doubt = f"On {changes.broken} items the variant's outputs are not finite."
        design = replace(design, doubt=doubt)
    comparison = with_outputs(judge(scores[0], scores[1], design, labels), changes)
    return Evidence(comparison, design, ids if truth is not None else [], scores[0], scores[1])


def _channels_last(forms: Mapping[str, Array]) -> int | None:
    """Two equal axes and then another are an image's height, its width and its classes."""
    shape = next(iter(forms.values())).shape
    return (
        -1 if len(forms) == 1 and len(shape) == 3 and shape[0] == shape[1] != shape[2] > 1 else None
    )


def _are_vectors(arrays: Sequence[SavedArray]) -> bool:
    """Many files of one axis are each an item's scores."""
    first = arrays[0].load()
    return len(arrays) > 1 and first.ndim <= 1 and first.dtype.kind == "f"


def _shared(
    old: SavedOutputs, new: SavedOutputs, labels: Labels, said: dict[str, None]
) -> dict[str, tuple[list[SavedArray], list[SavedArray]]]:
    if len(old.outputs) == len(new.outputs) == 1:
        [(name, own)], [others] = old.outputs.items(), new.outputs.values()
        found = {name: (own, others)}
    else:
        found = {n: (own, new.outputs[n]) for n, own in old.outputs.items() if n in new.outputs}
        if alone := sorted(old.outputs.keys() ^ new.outputs.keys()):
            said[f"Only one arm has {listed(alone, 5)}, which is left out."] = None
    if not found:
        raise InputError(
            f"{labels.baseline} has the outputs {listed(list(old.outputs), 5) or 'none'}, and "
            f"{labels.variant} has {listed(list(new.outputs), 5) or 'none'}. Give them the same "
            "names."
        )
    for own, others in found.values():
        names = [{one.file for one in arm} for arm in (own, others)]
        if len(own) == len(others) and names[0] & names[1] and names[0] != names[1]:
            raise InputError(
                f"Only one arm has {min(names[0] ^ names[1])}. Both need the same items."
            )
    return found


def _refuse_other_items(old: SavedOutputs, new: SavedOutputs, labels: Labels) -> None:
    shared = {name: (own, new.inputs.get(name)) for name, own in old.inputs.items()}
    for name, (own, others) in (shared | {"labels": (old.labels, new.labels)}).items():
        if own and others:
            one, other = (_items(arm, per_file=False) for arm in (own, others))
            for (item, a), (_, b) in zip(one, other, strict=False):
                if a.shape == b.shape and not np.allclose(a, b, 1e-2, 1e-2, equal_nan=True):
                    raise InputError(
                        f"{labels.baseline} and {labels.variant} have other {name} for item "
                        f"{item}. Save both arms' outputs for the same items, in the same order."
                    )


def _truth(path: Path | None, saved: Sequence[SavedArray]) -> list[Array] | None:
    if path and not holds_arrays(path):
        return _labels_in_a_table(path)
    if path:
        found = read_saved(path)
        if not (saved := found.labels) and len(found.outputs) != 1:
            raise InputError(f"--labels {path} has several arrays, and none is named labels.")
        saved = saved or next(iter(found.outputs.values()))
    return [item for _, item in _items(saved, per_file=False)] if saved else None


def _items(arrays: Sequence[SavedArray], *, per_file: bool) -> Iterator[tuple[str, Array]]:
    for saved in arrays:
        array = saved.load()
        rows = array[None] if per_file or not array.ndim else array
        for number in range(len(rows)):
            place = f"{saved.file}[{number}]" if len(rows) > 1 else saved.file
            yield place if len(arrays) > 1 else str(number), np.asarray(rows[number, ...])


def _chunks(
    streams: Sequence[Iterator[tuple[str, Array]]], names: Sequence[str], labels: Labels
) -> Iterator[list[tuple[str, dict[str, StoredOutput], dict[str, StoredOutput]]]]:
    """`streams` has the baseline's and the variant's items for each of the `names` in turn."""
    chunk, size = [], 0
    everything = tqdm(zip_longest(*streams), "Comparing", unit=" items", delay=2, leave=False)
    for count, parts in enumerate(everything):
        if None in parts:
            short = parts.index(None)
            raise InputError(
                f"{names[short // 2]} ends after {count} items in "
                f"{(labels.baseline, labels.variant)[short % 2]}, but there are more elsewhere. "
                "Every output needs the same items in both arms."
            )
        arms: tuple[dict[str, StoredOutput], dict[str, StoredOutput]] = {}, {}
        for name, (item, old), (_, new) in zip(names, parts[::2], parts[1::2], strict=True):
            if old.squeeze().shape != new.squeeze().shape:
                raise InputError(
                    f"For item {item}, {name} has the shape {old.shape} in {labels.baseline} and "
                    f"{new.shape} in {labels.variant}. Save both in one layout."
                )
            if (old.dtype.kind == "f") != (new.dtype.kind == "f"):
                raise InputError(
                    f"{name} is {old.dtype} in {labels.baseline} and {new.dtype} in "
                    f"{labels.variant}. If it is quantised, convert it back first."
                )
            shape = old.shape[:1] if old.ndim and old.size == len(old) else old.shape
            for arm, array in zip(arms, (old, new), strict=True):
                arm[name] = StoredOutput(shape, array.reshape(shape))
            size += old.size + 100
        chunk.append((parts[0][0], *arms))
        if size > _VALUES_AT_ONCE:
            yield chunk
            chunk, size = [], 0
    yield from filter(None, [chunk])


def _right(
    predicted: Sequence[tuple[Array, Array]],
    label: Array,
    item: str,
    broken: bool,
    classes: int | None,
) -> tuple[float, float, int]:
    """How many predictions each arm has right, and of how many. A negative label is left out."""
    if not predicted:
        raise InputError("No output holds scores of classes. Name their axis with --class-axis.")
    (old, new), label = predicted[0], label.reshape(-1)
    if len(label) > 1 == len(old) and np.isin(label, (0, 1)).all() and label.sum() == 1:
        label = np.flatnonzero(label)  # one-hot
    if label.shape != old.shape or (label % 1).any():
        raise InputError(
            f"Item {item} has {len(old)} predictions, and its labels are not {len(old)} whole "
            "numbers. Check them, and --class-axis."
        )
    is_void = (label == 255) & (len(label) > 1 and (classes or 0) <= 255)
    counted = (label >= 0) & ~is_void
    if classes and (label[counted] >= classes).any():
        raise InputError(
            f"Item {item} has the label {label[counted].max():g}, but the {classes} classes are "
            f"numbered from 0 to {classes - 1}."
        )
    right = [float(((own == label) & counted).sum()) for own in (old, new)]
    return right[0], np.nan if broken else right[1], int(counted.sum())


def _describe(forms: Mapping[str, Array], tally: Tally, *, per_file: bool, assumed: bool) -> str:
    shapes = ", ".join(f"{name} of shape {item.shape}" for name, item in forms.items())
    text = f"An item is {'a file' if per_file else 'a row of a file'}, with {shapes}."
    for name, predictor in tally.predictors.items():
        if predictor.kind == "largest":
            size = forms[name].shape[predictor.axis]
            other = " (if not, pass --class-axis N or none)" if assumed else ""
            text += f" {name} is taken as the scores of {size} classes{other}."
    return text


def _about_the_labels(scores: Array, weights: Array) -> Iterator[str]:
    if weights.any() and np.average(scores, weights=weights) < 0.1:
        yield "The baseline gets under 10% right. Check that the labels are in the items' order."


def _labels_in_a_table(path: Path) -> list[Array]:
    table = read_table(path)
    column = 0 if len(table.header) == 1 else table.find(_LABEL_COLUMNS)
    if column is None:
        raise InputError(
            f"--labels {path} has no column named label. It has {', '.join(table.header)}."
        )
    return list(table.numbers([column])[0][0])
