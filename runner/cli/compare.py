"""A verdict on scores or model outputs that you already have, in files or in MLflow."""

import argparse
import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from runner.analysis.errors import InputError
from runner.analysis.items.reading import ItemColumns, item_files, read_items, table_of_items
from runner.analysis.items.verdicts import findings_for_items
from runner.analysis.items.whole_set import statistic_named
from runner.analysis.report.findings import Findings
from runner.analysis.report.next_step import NextStep, example_margin
from runner.analysis.report.text import as_text
from runner.analysis.scores.columns import Columns
from runner.analysis.scores.layout import read_scores
from runner.analysis.scores.question import Question
from runner.analysis.scores.run_files import run_files, table_of_runs
from runner.analysis.scores.verdicts import findings_for
from runner.analysis.statistics.warnings import DOUBTFUL_MARGIN
from runner.analysis.tables.formats import read_table
from runner.analysis.tables.paths import ARM, files_by_arm
from runner.analysis.tables.table import Table
from runner.cli.console import Exit, answer, answer_json, answer_next_steps, say
from runner.cli.parser import Parser
from runner.cli.saved_outputs import are_outputs, from_outputs
from runner.secrets import redact
from runner.store import outputs

_EXAMPLES = """\
seedtrial compare scores.csv --margin 0.005    (columns such as variant, seed, accuracy)
seedtrial compare runs/old runs/new --metric val_loss
seedtrial compare --items fp32.csv int8.csv --margin 0.01"""
_ONE_OF_TWO = {
    "row": (
        ("--last", "last", "of a run with a row for each epoch, take the last"),
        ("--best", "best", "take the best of those rows"),
    ),
    "lower_is_better": (
        ("--lower-is-better", True, "as for a loss; by default the metric's name decides"),
        ("--higher-is-better", False, "as for an accuracy"),
    ),
    "paired": (
        ("--paired", True, "pair the runs by their order, where they have no seeds"),
        ("--unpaired", False, "treat the arms' runs as unrelated"),
    ),
}


def main(arguments: Sequence[str]) -> Exit:
    options = _parser().parse_intermixed_args(arguments)
    _check(options)
    command = redact(shlex.join(["python", "-m", "runner", "compare", *arguments]))
    if are_outputs(options):
        margin = _margin(options.margin, percent=False)
        return _conclude(from_outputs(options, margin, command), options, [], arguments)
    paths, arms = options.paths, {}
    one_table = len(paths) == 1 and not os.path.isdir(paths[0]) and not _is_glob(paths[0])
    if paths and not one_table:
        arms = files_by_arm(paths, item_files if options.items else run_files)
    read = [file for files in arms.values() for file in files] or list(map(Path, paths))
    if options.out:
        outputs.check(options.out, spare=read)
    return _conclude(_findings(*_table(options, arms), options, command), options, read, arguments)


def _conclude(
    findings: Findings, options: argparse.Namespace, read: list[Path], arguments: Sequence[str]
) -> Exit:
    c = findings.comparisons[0]
    lacks_a_margin = c.verdict == "inconclusive" and c.margin is None and c.gap is not None
    if lacks_a_margin and c.baseline_scores.mean is not None:
        margin, purpose = example_margin(c.baseline_scores.mean)
        again = redact(shlex.join(["compare", *arguments, "--margin", margin]))
        findings = replace(findings, next_steps=[NextStep(purpose, again)])
    for sentence in findings.reading:
        say(sentence)
    if options.json:
        answer_json(findings.to_dict())
    else:
        answer(as_text(findings, options.require, options.max_changed))
    if options.out:
        from runner.analysis.report.files import render

        outputs.write(options.out, render(findings), spare=read)
        say(f"Report: {options.out / 'report.html'}")
    answer_next_steps(
        () if options.json else findings.next_steps, after_a_gate=options.max_changed is not None
    )
    return Exit.DONE if findings.meets(options.require, options.max_changed) else Exit.NOT_MET


def _parser() -> Parser:
    parser = Parser("compare", __doc__, _EXAMPLES)
    add = parser.add_argument
    add("paths", nargs="*", help="one table of all arms, or a file, folder or glob for each arm")
    add("--margin", help="the smallest gap that matters, as 0.005 or 0.5%% (default: one seed SD)")
    add("--metric", help="the column, or MLflow metric, that holds the score")
    add("--baseline", help="the arm to compare against")
    add("--variant", action="append", default=[], help="arms to compare; by default all the others")
    add("--alpha", type=float, default=0.05, help="the error rate (default 0.05)")
    add("--require", choices=("equivalent", "not_worse"), help="exit 1 otherwise; needs --margin")
    add("--out", type=Path, help="a folder for the report")
    add("--json", action="store_true", help="print one JSON object")

    runs = parser.add_argument_group("how to read the runs")
    add = runs.add_argument
    add(
        "--arm-column", "--arm-param", metavar="NAME", help="the column or param that names the arm"
    )
    add("--seed-column", "--seed-param", metavar="NAME", help="the one that pairs the runs")
    add("--by", action="append", default=[], help="a column or param whose values are kept apart")
    add("--sheet", help="the sheet of a workbook")
    add("--in-line", choices=("first", "last"), help="where a log's line has several values")
    add("--experiment", help="an MLflow experiment, in place of a table")
    add("--filter", default="", help="an MLflow search filter for its runs")
    for name, choices in _ONE_OF_TWO.items():
        either = runs.add_mutually_exclusive_group()
        for flag, value, text in choices:
            either.add_argument(flag, dest=name, action="store_const", const=value, help=text)

    add = parser.add_argument_group("two fixed models, item by item").add_argument
    add("--items", action="store_true", help="the rows are test items, not runs")
    add("--id-column", metavar="NAME", help="the column that matches the items")
    add("--weight", help="a column of weights, such as each item's tokens")
    add("--label-column", metavar="NAME", help="the right answers, where the arms hold predictions")
    add("--statistic", help="a score of the whole set, such as macro_f1 or my.function")

    add = parser.add_argument_group("saved outputs: .npy, .npz or .safetensors").add_argument
    add("--labels", type=Path, help="a file of the right classes")
    add("--class-axis", metavar="N", help="the axis of the classes, or none")
    add("--item-per-file", action="store_true", help="the files have no axis for the batch")
    add("--max-changed", type=float, help="exit 1 if a larger share of predictions changed")
    return parser


def _check(options: argparse.Namespace) -> None:
    if bool(options.paths) == (options.experiment is not None):
        raise InputError(
            "Give either a table of scores, a path for each arm, or --experiment NAME."
        )
    if options.require and options.margin is None:
        raise InputError(
            f"--require {options.require} needs --margin: the gap that matters to you."
        )
    if options.filter and options.paths:
        raise InputError("--filter is for --experiment; it would do nothing to a table.")
    if options.sheet and not options.paths:
        raise InputError("--sheet is for a workbook; it would do nothing to an experiment.")
    for flag in ("id_column", "weight", "label_column", "statistic"):
        if getattr(options, flag) and not options.items:
            raise InputError(f"--{flag.replace('_', '-')} is for test items. Pass --items too.")
    for_runs = {
        "--experiment": options.experiment,
        "--seed-column": options.seed_column,
        "--unpaired": options.paired is False,
        f"--{options.row}": options.row,
    }
    for flag, given in for_runs.items():
        if given and options.items:
            raise InputError(f"{flag} is for runs, and does not go with --items.")
    if options.row and options.experiment:
        raise InputError(f"--{options.row} is for files. An experiment gives each last value.")


def _is_glob(path: str) -> bool:
    return not os.path.exists(path) and any(mark in path for mark in "*?[")


def _table(options: argparse.Namespace, arms: dict[str, list[Path]]) -> tuple[Table, Columns]:
    given = (options.baseline, *options.variant)
    columns = Columns(
        arm=options.arm_column,
        seed=options.seed_column,
        metric=options.metric,
        by=options.by,
        arms=[name for text in given if text for name in (text, *text.split(","))],
        row=options.row,
        lower_is_better=options.lower_is_better,
        in_line=options.in_line,
    )
    if arms:
        source = " and ".join(options.paths) if len(options.paths) < 3 else "these files"
        if options.items:
            table = table_of_items(arms, options.sheet, source)
        else:
            table = table_of_runs(arms, columns, options.sheet, source)
        return table, replace(columns, arm=columns.arm or ARM)
    if options.paths:
        return read_table(Path(options.paths[0]), options.sheet), columns
    from runner.store.tracking.scores import experiment_table

    table = experiment_table(
        options.experiment,
        metric=options.metric or "score",
        arm=options.arm_column or "variant",
        seed=options.seed_column,
        by=options.by,
        query=options.filter,
    )
    metric = table.header[table.header.index("status") + 1]
    return table, replace(columns, arm="arm", seed=None, metric=metric)


def _findings(
    table: Table, columns: Columns, options: argparse.Namespace, command: str
) -> Findings:
    def question(percent: bool) -> Question:
        return Question(
            baseline=options.baseline,
            variants=options.variant,
            margin=_margin(options.margin, percent),
            alpha=options.alpha,
            paired=options.paired,
            lower_is_better=options.lower_is_better,
            gates=bool(options.require),
        )

    if not options.items:
        runs = read_scores(table, columns)
        return findings_for(runs, question(runs.percent), command)
    given = ItemColumns(
        options.id_column, options.weight, options.label_column, bool(options.paired)
    )
    statistic = options.statistic and statistic_named(options.statistic)
    items = read_items(table, columns, replace(given, statistic=statistic))
    return findings_for_items(items, question(items.percent), command)


def _margin(text: str | None, percent: bool) -> float | None:
    if text is None:
        return None
    try:
        margin = float(text.removesuffix("%"))
    except ValueError:
        raise InputError(f"--margin {text} must be a number above 0, such as 0.005.") from None
    if text.endswith("%") and not percent:
        raise InputError(f"--margin {text}: the scores have no percent signs. Use their own units.")
    if percent and not text.endswith("%") and margin >= DOUBTFUL_MARGIN:
        raise InputError(
            f"--margin {text} would be {100 * margin:g} percentage points. Write {text}% or "
            f"{100 * margin:g}%, whichever you mean."
        )
    return margin / 100 if text.endswith("%") else margin
