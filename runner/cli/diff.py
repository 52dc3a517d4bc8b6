"""Say how a rewrite's numbers differ, forward and backward, without training."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from runner.analysis.errors import InputError
from runner.analysis.numerics.difference import Difference, Kind
from runner.cli.console import answer, answer_json, say
from runner.cli.exits import Exit
from runner.cli.inspection import heading, names, parse_with_command
from runner.cli.parser import Parser
from runner.config.plan import ArmPair, plan_for
from runner.inspection.questions import DiffQuestion
from runner.trial.inspecting import inspect_pairs


def main(arguments: Sequence[str]) -> Exit:
    parser = Parser("diff", __doc__)
    parser.add_argument(
        "what", nargs="*", help="a pair file, or a trial's settings: variant=NAME ..."
    )
    parser.add_argument(
        "--require", choices=[kind.value for kind in Kind][:-1], help="exit 1 beyond this class"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parse_with_command(parser, arguments)
    if not (options.what or options.swap or options.against):
        parser.error("name a pair file, variant=NAME or --swap OLD=NEW")
    first, *rest = options.what or ["="]
    found: Sequence[tuple[ArmPair | None, Difference]]
    if "=" not in first or Path(first).is_file():
        found = [(None, _pair_file(Path(first), rest))]
    else:
        found = inspect_pairs(plan_for([*options.what, *options.rest]), DiffQuestion.of, say)
    ranks = [difference.kind.rank for _, difference in found]
    if options.json:
        entries = [(names(pair) if pair else {}) | one.to_dict() for pair, one in found]
        worst = entries[ranks.index(max(ranks))]
        answer_json(worst | {"variants": entries} if len(entries) > 1 else worst)
    else:
        answer("\n\n\n".join(f"{heading(p)}\n{one}" if p else str(one) for p, one in found))
    beyond = options.require and max(ranks) > Kind(options.require).rank
    return Exit.NOT_MET if beyond else Exit.DONE


def _pair_file(path: Path, settings: Sequence[str]) -> Difference:
    if settings:
        raise InputError(
            f"A pair file takes no settings, and one is read at a time: {settings[0]}."
        )
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give a pair file, or variant=NAME.")
    from runner.inspection.pair_file import diff_pair_file

    with _printing_to_stderr():
        return diff_pair_file(path)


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
