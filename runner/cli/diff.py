"""Say what a rewrite changes, or at which step two training runs part, and why."""

import argparse
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from runner.analysis.errors import InputError
from runner.analysis.numerics import progress
from runner.analysis.numerics.difference import MODES, Difference, Kind
from runner.analysis.numerics.wording import in_terms_of_arms
from runner.cli.console import Exit, answer, answer_json, answer_next_steps, say
from runner.cli.diff_reports import DiffReports
from runner.cli.inspection import heading, names, parse_with_command
from runner.cli.parser import Parser
from runner.config.plan import plan_for
from runner.execution.inspecting import Inspect, WatchRun
from runner.execution.lockstep import DEFAULT_STEPS, Compared, InLockstep
from runner.execution.requests import Request
from runner.inspection.questions import DiffOptions, DiffQuestion
from runner.instrument.model_calls import Wanted
from runner.store.files import write_whole
from runner.tasks.interface import Arm
from runner.trial.inspecting import inspect_pairs
from runner.trial.next_steps import after_a_diff

_EXAMPLES = """\
seedtrial diff --swap torch.nn.functional.gelu=my_ops.gelu -- python train.py
seedtrial diff --against-command 'python old.py' -- python new.py
seedtrial diff --against main --require rounding -- python train.py
seedtrial diff pair.py    (a file that defines reference, candidate and inputs())

The answer is identical, rounding (the same function), edge (it differs only on
some unusual inputs) or different."""


def main(arguments: Sequence[str]) -> Exit:
    parser = Parser("diff", __doc__, _EXAMPLES)
    parser.add_argument("what", nargs="*", help="key=value, such as variant=NAME; or a pair file")
    parser.add_argument(
        "--require",
        choices=[kind.value for kind in Kind][:-1],
        help="exit 1 if they differ by more than this",
    )
    parser.add_argument(
        "--mode", choices=[*MODES, "both"], help="compare in train mode, eval mode or both"
    )
    parser.add_argument("--fixed-shapes", action="store_true", help="try no other shape or layout")
    parser.add_argument(
        "--whole-run", action="store_true", help="check a rewrite along a whole training run"
    )
    parser.add_argument(
        "--steps",
        type=_steps,
        metavar="N",
        help=f"optimizer steps to compare: a number, or all (default {DEFAULT_STEPS})",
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
    if "=" in first and not Path(first).is_file():
        return _in_a_task(options, asked, f"seedtrial diff {shlex.join(arguments)}")
    if options.whole_run or options.steps:
        raise InputError("A pair file has no training run. Leave out --whole-run and --steps.")
    found = _pair_file(Path(first), [*rest, *options.rest], asked)
    if options.json:
        answer_json(found.to_dict())
    else:
        answer(str(found))
    return _conclude([found], options)


def _in_a_task(options: argparse.Namespace, asked: DiffOptions, command: str) -> Exit:
    plan = plan_for([*options.what, *options.rest], may_change_nothing=True)
    reports = DiffReports(plan, command)
    requests = partial(_request, options, asked, reports)
    answers, refused = inspect_pairs(plan, requests, say, reports.prepare)
    found, entries, texts, steps, failed = [], [], [], [], False
    for pair, one in answers:
        difference, failure = (
            (one.difference, one.failure) if isinstance(one, Compared) else (one, None)
        )
        steps.append([] if failure else after_a_diff(plan, pair, difference))
        found.append(difference)
        entries.append(
            names(pair) | difference.to_dict() | {"next_steps": [s.to_dict() for s in steps[-1]]}
        )
        texts.append(f"{heading(pair)}\n{in_terms_of_arms(str(difference))}")
        if failure:
            failed = True
            say(f"Error: {failure}")
    if options.json:
        worst = entries[found.index(_worst(found))]
        answer_json(worst | ({"variants": entries} if len(entries) > 1 else {}))
    else:
        answer("\n\n\n".join(texts))
    status = _conclude(found, options, is_whole=not (refused or failed))
    for (pair, one), own in zip(answers, steps, strict=True):
        reports.write(pair, one, own)
    answer_next_steps(() if options.json else dict.fromkeys(chain(*steps)))
    return Exit.BAD_INPUT if refused else Exit.FAILED if failed else status


def _worst(found: Sequence[Difference]) -> Difference:
    return max(found, key=lambda one: one.kind.rank)


def _conclude(
    found: Sequence[Difference], options: argparse.Namespace, *, is_whole: bool = True
) -> Exit:
    if options.plot:
        _plot(_worst(found), options.plot)
    if not options.require:
        return Exit.DONE
    met = is_whole and all(one.meets(options.require) for one in found)
    say(f"--require {options.require} is {'met' if met else 'not met'}.")
    return Exit.DONE if met else Exit.NOT_MET


def _steps(text: str) -> int | str:
    if text != "all" and not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number above 0 nor all")
    return text if text == "all" else int(text)


def _request(
    options: argparse.Namespace,
    asked: DiffOptions,
    reports: DiffReports,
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
