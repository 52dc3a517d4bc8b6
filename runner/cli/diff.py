"""Say how a rewrite's numbers differ, or at which step and stage two runs part."""

import argparse
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from runner.analysis.errors import InputError
from runner.analysis.numerics import progress
from runner.analysis.numerics.difference import MODES, Difference, Kind
from runner.cli.console import Exit, answer, answer_json, say
from runner.cli.inspection import heading, names, parse_with_command
from runner.cli.parser import Parser
from runner.cli.step_reports import StepReports
from runner.config.plan import ArmPair, plan_for
from runner.execution.inspecting import Inspect, WatchRun
from runner.execution.lockstep import DEFAULT_STEPS, Compared, InLockstep
from runner.execution.requests import Request
from runner.inspection.questions import DiffOptions, DiffQuestion
from runner.instrument.model_calls import Wanted
from runner.store.files import write_whole
from runner.tasks.interface import Arm
from runner.trial.inspecting import inspect_pairs


def main(arguments: Sequence[str]) -> Exit:
    parser = Parser("diff", __doc__)
    parser.add_argument(
        "what", nargs="*", help="a pair file, or a trial's settings: variant=NAME ..."
    )
    parser.add_argument(
        "--require", choices=[kind.value for kind in Kind][:-1], help="exit 1 beyond this class"
    )
    parser.add_argument("--mode", choices=[*MODES, "both"], help="the mode that decides the class")
    parser.add_argument("--fixed-shapes", action="store_true", help="try no other shape or layout")
    parser.add_argument("--whole-run", action="store_true", help="compare along the whole run")
    parser.add_argument(
        "--steps",
        type=_steps,
        metavar="N",
        help=f"compare two runs for so many optimizer steps, or all ({DEFAULT_STEPS})",
    )
    parser.add_argument("--plot", type=Path, metavar="PNG", help="draw the error of every layer")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parse_with_command(parser, arguments)
    if not (options.what or options.names_a_change):
        parser.error(
            "name a pair file, variant=NAME, --swap, --against, --against-command or --extra-args"
        )
    first, *rest = options.what or ["="]
    modes = options.mode and (MODES if options.mode == "both" else (options.mode,))
    asked = DiffOptions(modes, options.fixed_shapes)
    if options.plot and (options.plot.suffix != ".png" or not options.plot.parent.is_dir()):
        raise InputError(f"--plot {options.plot} must be a .png file in a folder that exists.")
    found: Sequence[tuple[ArmPair | None, Difference]]
    refused, in_lockstep = False, []
    if "=" not in first or Path(first).is_file():
        if options.whole_run or options.steps:
            raise InputError("--whole-run and --steps are not for this: a pair file has no run.")
        found = [(None, _pair_file(Path(first), [*rest, *options.rest], asked))]
    else:
        plan = plan_for([*options.what, *options.rest], may_change_nothing=True)
        reports = StepReports(plan, f"seedtrial diff {shlex.join(arguments)}")
        answers, refused = inspect_pairs(plan, partial(_request, options, asked, reports), say)
        in_lockstep = [(pair, one) for pair, one in answers if isinstance(one, Compared)]
        found = [(p, one.difference if isinstance(one, Compared) else one) for p, one in answers]
    worst = max(range(len(found)), key=lambda number: found[number][1].kind.rank)
    if options.json:
        entries = [(names(pair) if pair else {}) | one.to_dict() for pair, one in found]
        answer_json(entries[worst] | ({"variants": entries} if len(entries) > 1 else {}))
    else:
        answer("\n\n\n".join(f"{heading(p)}\n{one}" if p else str(one) for p, one in found))
    if options.plot:
        _plot(found[worst][1], options.plot)
    for pair, compared in in_lockstep:
        reports.write(pair, compared)
    if refused:
        return Exit.BAD_INPUT
    if any(compared.failure for _, compared in in_lockstep):
        return Exit.FAILED
    met = (one.meets(options.require) for _, one in found)
    return Exit.NOT_MET if options.require and not all(met) else Exit.DONE


def _steps(text: str) -> int | str:
    if text != "all" and not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number above 0 nor all")
    return text if text == "all" else int(text)


def _request(
    options: argparse.Namespace,
    asked: DiffOptions,
    reports: StepReports,
    baseline: Arm,
    variant: Arm,
    seed: int,
) -> list[Request[Any]]:
    question = DiffQuestion.of(baseline, variant, asked)
    if options.steps or not variant.task.shares_a_process_with(baseline.task):
        if not question.trains or variant.needs.stack > 1:
            raise InputError(
                "--steps compares two runs as they train, with no apply, weights or stack."
            )
        steps = options.steps or ("all" if options.whole_run else DEFAULT_STEPS)
        logs = reports.folder_for(variant)
        return [
            InLockstep(
                baseline, variant, seed, None if steps == "all" else int(steps), asked.modes, logs
            )
        ]
    if options.whole_run:
        if question.baseline or not question.variant or not question.trains:
            raise InputError(
                "--whole-run compares a variant's rewrites with the code as it is written, while "
                "that runs. It takes no other baseline, apply=inference or weights."
            )
        return [WatchRun(baseline, seed, question.shadow)]
    question = question.in_its_runtime(baseline, variant)
    wanted = Wanted(items=32, methods=False) if question.runtime else None
    return [Inspect(baseline, variant, seed, question, echo=True, follow=True, wanted=wanted)]


def _plot(difference: Difference, path: Path) -> None:
    from runner.analysis.report import plots

    if picture := plots.error(difference):
        write_whole(path, picture)
    say(f"Plot: {path}" if picture else "There is no difference to plot.")


def _pair_file(path: Path, settings: Sequence[str], options: DiffOptions) -> Difference:
    if settings:
        raise InputError(
            f"A pair file takes no settings, and one is read at a time: {settings[0]}."
        )
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give a pair file, or variant=NAME.")
    from runner.inspection.pair_file import diff_pair_file

    with _printing_to_stderr(), progress.shown(say):
        return diff_pair_file(path, options)


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """What the user's code prints must not get into our JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
