"""A verdict on scores that you already have, in a table or in an MLflow experiment."""

import argparse
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from runner.analysis.errors import InputError
from runner.analysis.scores.layout import Columns, Reading, read_scores
from runner.analysis.scores.table import read_table
from runner.cli.console import answer, answer_json, say
from runner.cli.exits import Exit
from runner.cli.parser import Parser
from runner.secrets import redact
from runner.store import outputs

_DOUBTFUL_MARGIN = 0.1


def main(arguments: Sequence[str]) -> Exit:
    options = _parser().parse_args(arguments)
    if (options.table is None) == (options.experiment is None):
        raise InputError("Give either a table of scores or --experiment NAME.")
    if options.require and options.margin is None:
        raise InputError(
            f"--require {options.require} needs --margin: the gap that matters to you."
        )
    if options.filter and options.table:
        raise InputError("--filter is for --experiment; it would do nothing to a table.")
    if options.out:
        outputs.check(options.out, spare=options.table)
    reading = _read(options)

    from runner.analysis.report.text import as_text
    from runner.analysis.scores.verdicts import Question, findings_for

    question = Question(
        baseline=options.baseline,
        variants=_variants(options.variant, reading),
        margin=_margin(options.margin, reading),
        alpha=options.alpha,
        paired=options.paired,
        lower_is_better=options.lower_is_better,
    )
    command = redact(shlex.join(["python", "-m", "runner", "compare", *arguments]))
    findings = findings_for(reading, question, command)
    for sentence in findings.reading:
        say(sentence)
    if options.json:
        answer_json(findings.to_dict())
    else:
        answer(as_text(findings, options.require))
    if options.out:
        from runner.analysis.report.files import render

        outputs.write(options.out, render(findings), spare=options.table)
        say(f"Report: {options.out / 'report.html'}")
    return Exit.DONE if findings.meets(options.require) else Exit.NOT_MET


def _parser() -> Parser:
    parser = Parser("compare", __doc__)
    add = parser.add_argument
    add(
        "table", nargs="?", type=Path, help="a CSV file: long (arm, seed, score) or a column an arm"
    )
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


def _read(options: argparse.Namespace) -> Reading:
    named = [
        name for given in (options.baseline, *options.variant) if given for name in given.split(",")
    ]
    columns = Columns(options.arm_column, options.seed_column, options.metric, options.by, named)
    if options.table:
        return read_scores(read_table(options.table), columns)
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
    return read_scores(table, replace(columns, arm="arm", seed=None, metric=metric))


def _variants(given: Sequence[str], reading: Reading) -> list[str]:
    """Commas separate names, unless an arm has them in its own."""
    arms = {score.arm for group in reading.groups for score in group.scores}
    return [name for text in given for name in ([text] if text in arms else text.split(","))]


def _margin(text: str | None, reading: Reading) -> float | None:
    if text is None:
        return None
    try:
        margin = float(text.removesuffix("%"))
    except ValueError:
        raise InputError(f"--margin {text} must be a number above 0, such as 0.005.") from None
    if text.endswith("%") and not reading.percent:
        raise InputError(f"--margin {text}: the scores have no percent signs. Use their own units.")
    if reading.percent and not text.endswith("%") and margin >= _DOUBTFUL_MARGIN:
        raise InputError(
            f"--margin {text} would be {100 * margin:g} percentage points. Write {text}% or "
            f"{100 * margin:g}%, whichever you mean."
        )
    return margin / 100 if text.endswith("%") else margin
