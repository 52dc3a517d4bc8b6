"""`compare` on folders of a model's saved outputs."""

import argparse
import re
from pathlib import Path

from runner.analysis.errors import InputError
from runner.analysis.report.findings import Findings
from runner.analysis.statistics.design import Design
from runner.analysis.tables.formats import SUFFIXES
from runner.store import outputs

_ARRAYS = (".npy", ".npz", ".safetensors")


def are_outputs(options: argparse.Namespace) -> bool:
    """A folder with a table in it holds scores, whatever checkpoints lie beside that."""
    paths = list(map(Path, options.paths))
    asked = options.labels or options.class_axis or options.item_per_file
    if asked or options.max_changed is not None:
        return True
    found = [{f.suffix.lower() for f in (p, *p.rglob("*")) if f.is_file()} for p in paths[:2]]
    return bool(found) and all(own & set(_ARRAYS) and own.isdisjoint(SUFFIXES) for own in found)


def from_outputs(options: argparse.Namespace, margin: float | None, command: str) -> Findings:
    from runner.analysis.items.saved_outputs import SavedLayout, findings_for_outputs

    for flag in (
        "variant",
        "metric",
        "by",
        "weight",
        "id_column",
        "label_column",
        "row",
        "statistic",
    ):
        if getattr(options, flag):
            raise InputError(
                f"--{flag.replace('_', '-')} is for tables, and not for saved outputs."
            )
    axis = options.class_axis
    if axis and not re.fullmatch(r"-?\d|none", axis):
        raise InputError(f"--class-axis {axis} will not work: give a number, such as 1, or none.")
    if not 0 <= (options.max_changed or 0) < 1:
        raise InputError(f"--max-changed {options.max_changed} must be a share, such as 0.005.")
    if options.out:
        outputs.check(options.out)
    paths = list(map(Path, options.paths))
    if options.baseline:
        named = [
            p for p in paths if options.baseline in (p.name, p.stem) or p == Path(options.baseline)
        ]
        if len(named) != 1:
            raise InputError(f"--baseline {options.baseline} is not one of the paths.")
        paths.sort(key=lambda path: path not in named)
    layout = SavedLayout(
        options.labels, axis if axis in (None, "none") else int(axis), options.item_per_file
    )
    design = Design(margin=margin, alpha=options.alpha)
    return findings_for_outputs(paths, layout, design, command)
