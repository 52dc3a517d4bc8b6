"""What the commands that look at a task's sample share: `diff`, `ops`, `blame` and `port`."""

from argparse import SUPPRESS, Namespace
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from runner.analysis.numerics.difference import FORMAT
from runner.cli.console import answer_json
from runner.cli.parser import Parser
from runner.config.inline import split_command
from runner.config.plan import ArmPair
from runner.inspection.questions import Blame, OpsReport


def parse_with_command(parser: Parser, arguments: Sequence[str]) -> Namespace:
    """Adds the flags that name a change. `rest` has them, and the command, for `plan_for`."""
    add = parser.add_argument_group("the change").add_argument

    def for_diff(text: str) -> str:
        """The other commands look at one program, and refuse these with the reason."""
        return text if parser.prog.endswith("diff") else SUPPRESS

    add("--swap", action="append", default=[], metavar="OLD=NEW", help="replace an op or module")
    add("--against", metavar="REV", help=for_diff("the baseline is this git revision"))
    add("--against-command", metavar="CMD", help=for_diff("the baseline is this command"))
    text = for_diff("the variant adds these arguments to the command")
    add("--extra-args", action="append", default=[], metavar="ARGS", help=text)
    add("--config-dir", metavar="DIR", help="a folder with your own variant files")
    parser.usage = "%(prog)s [options] [key=value ...] [-- YOUR COMMAND]"
    ours, command = split_command(arguments)
    while "--extra-args" in ours[:-1]:  # argparse would take its value for a flag
        at = ours.index("--extra-args")
        ours[at : at + 2] = ["=".join(ours[at : at + 2])]
    options = parser.parse_intermixed_args(ours)
    options.rest = [f"--swap={swap}" for swap in options.swap]
    options.rest += [f"--against={options.against}"] if options.against else []
    options.rest += [f"--extra-args={args}" for args in options.extra_args]
    if options.against_command is not None:
        options.rest.append(f"--against-command={options.against_command}")
    options.names_a_change = bool(options.rest)
    options.rest += ["--config-dir", options.config_dir] if options.config_dir else []
    options.rest += [] if command is None else ["--", *command]
    return options


def names(pair: ArmPair) -> dict[str, Any]:
    """The fields that lead a pair's JSON."""
    return {
        "task": pair.variant.task.name,
        "baseline": pair.baseline.variant.name,
        "variant": pair.variant.variant.name,
        "settings": pair.swept,
    }


def heading(pair: ArmPair) -> str:
    return pair.title + "".join(f", {key}={value}" for key, value in pair.swept.items())


def answer_entries(entries: Sequence[dict[str, Any]]) -> None:
    """One JSON object, whether there is one pair or several."""
    answer_json({"format": FORMAT} | (entries[0] if len(entries) == 1 else {"variants": entries}))


def fields_of(answer: Blame | OpsReport) -> dict[str, Any]:
    fields = asdict(answer)
    del fields["coverage"]
    return fields | answer.coverage.to_dict()
