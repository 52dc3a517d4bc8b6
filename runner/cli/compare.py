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
from runner.cli.console import Exit, answer, answer_json, say
from runner.cli.parser import Parser
from runner.cli.saved_outputs import are_outputs, from_outputs
from runner.secrets import redact
from runner.store import outputs


def main(arguments: Sequence[str]) -> Exit:
    options = _parser().parse_intermixed_args(arguments)
    _check(options)
    command = redact(shlex.join(["python", "-m", "runner", "compare", *arguments]))
    if are_outputs(options):
        margin = _margin(options.margin, percent=False)
        return _conclude(from_outputs(options, margin, command), options, read=[])
    paths, arms = options.paths, {}
    one_table = len(paths) == 1 and not os.path.isdir(paths[0]) and not _is_glob(paths[0])
    if paths and not one_table:
        arms = files_by_arm(paths, item_files if options.items else run_files)
    read = [file for files in arms.values() for file in files] or list(map(Path, paths))
    if options.out:
        outputs.check(options.out, spare=read)
    return _conclude(_findings(*_table(options, arms), options, command), options, read)


def _conclude(findings: Findings, options: argparse.Namespace, read: list[Path]) -> Exit:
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
    return Exit.DONE if findings.meets(options.require, options.max_changed) else Exit.NOT_MET


def _parser() -> Parser:
    parser = Parser("compare", __doc__)
    add = parser.add_argument
    add("paths", nargs="*", help="one table of all arms, or a file, folder or glob for each arm")
    add("--sheet", help="the sheet of a workbook")
    add("--items", action="store_true", help="the rows are test items, scored by two fixed models")
    add("--id-column", help="with --items, the column that matches the items")
    add("--weight", help="with --items, a column of weights, such as each item's tokens")
    add("--label-column", help="with --items, the right answers, where the arms hold predictions")
    add("--statistic", help="with --items, a score of the whole set: macro_f1, or my.function")
    add("--in-line", choices=("first", "last"), help="where a log's line has several values")
    add("--labels", type=Path, help="for saved outputs, the right classes")
    add("--class-axis", help="for saved outputs, the axis of the classes, or none")
    add("--item-per-file", action="store_true", help="saved outputs have no axis for the batch")
    add("--max-changed", type=float, help="exit 1 if a larger share of predictions changed")
    rows = parser.add_mutually_exclusive_group()
    for row in ("last", "best"):
        text = f"of a run with a row for each epoch, take the {row}"
        rows.add_argument(f"--{row}", dest="row", action="store_const", const=row, help=text)
    add("--experiment", help="an MLflow experiment, in place of a table")
    add("--filter", default="", help="an MLflow search filter for its runs")
    add("--baseline", help="the arm to compare against")
    add("--variant", action="append", default=[], help="arms to compare; by default all the others")
    add("--metric", help="the column, or MLflow metric, that holds the score")
    add("--arm-column", "--arm-param", help="the column, or MLflow param, that names the arm")
    add("--seed-column", "--seed-param", help="the column, or MLflow param, that pairs the runs")
    add("--by", action="append", default=[], help="a column or param whose values are kept apart")
    add("--margin", help="the gap that matters, such as 0.005 or 0.5%%; by default one seed SD")
    add("--alpha", type=float, default=0.05, help="the error rate (default 0.05)")
    add("--require", choices=("equivalent", "not_worse"), help="exit 1 otherwise; needs --margin")
    add("--out", type=Path, help="a folder for the report")
    add("--json", action="store_true", help="print one JSON object")
    for name, yes, no in (
        ("lower_is_better", "--lower-is-better", "--higher-is-better"),
        ("paired", "--paired", "--unpaired"),
    ):
        either = parser.add_mutually_exclusive_group()
        either.add_argument(yes, dest=name, action="store_true", default=None)
        either.add_argument(no, dest=name, action="store_false", default=None)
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
