"""The parts of a command line that name the code and the change: `--`, `--swap` and `--against`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from runner.analysis.errors import InputError
from runner.config.arguments import literal
from runner.tasks.revisions import commit_of

_SWAP = re.compile(r"\s*([\w.:]+)\s*=\s*([\w.:]+)\s*(?:@(.+))?")
_LONGEST_NAME = 60


@dataclass(frozen=True)
class Inline:
    rewrites: tuple[dict[str, Any], ...] = ()
    against: str | None = None
    commit: str | None = None

    @property
    def variant_name(self) -> str | None:
        """For the variant that the flags make, where none is named."""
        leaves = (
            [name.split(".")[-1] for name in (r["replace"], r["with"])] for r in self.rewrites
        )
        name = "+".join(dict.fromkeys(f"{old}_to_{new}" for old, new in leaves))[:_LONGEST_NAME]
        return name or ("working_tree" if self.against else None)

    def variant_file(self, *, is_baseline: bool) -> dict[str, Any]:
        """What the flags add to an arm's variant file."""
        added: dict[str, Any] = {"rewrites": [] if is_baseline else list(self.rewrites)}
        return added | (
            {"task": {"against": self.commit, "checkout": is_baseline}} if self.commit else {}
        )


def split_inline(arguments: Sequence[str]) -> tuple[list[str], Inline]:
    """The arguments for Hydra, and the rest."""
    ours, command = split_command(arguments)
    rest, values = [], {"--swap": list[str](), "--against": list[str]()}
    remaining = iter(ours)
    for argument in remaining:
        flag, equals, value = argument.partition("=")
        if flag in values:
            values[flag].append(value if equals else next(remaining, ""))
        else:
            rest.append(argument)
    if command is not None:
        if not command:
            raise InputError("Nothing follows --. Put your command there: -- python train.py")
        for named in (text for text in rest if text.startswith("task=") and text != "task=command"):
            raise InputError(f"{named} and a command after -- both say what to run. Give one.")
        rest = ["task=command", f"task.command=[{','.join(map(literal, command))}]", *rest]
    if len(values["--against"]) > 1 or "" in values["--against"]:
        raise InputError("--against takes one git revision, as in --against main.")
    against = next(iter(values["--against"]), None)
    rewrites = tuple(map(_rewrite, values["--swap"]))
    return rest, Inline(rewrites, against, against and commit_of(against))


def split_command(arguments: Sequence[str]) -> tuple[list[str], list[str] | None]:
    if "--" not in arguments:
        return list(arguments), None
    at = arguments.index("--")
    return list(arguments[:at]), list(arguments[at + 1 :])


def _rewrite(text: str) -> dict[str, Any]:
    if not (match := _SWAP.fullmatch(text)):
        raise InputError(
            f"--swap {text} will not work: write OLD=NEW or OLD=NEW@WHERE with dotted names, as "
            "in --swap torch.nn.ReLU=torch.nn.SiLU"
        )
    old, new, where = match.groups()
    if old == new:
        raise InputError(f"--swap {text} changes nothing, so it would be reported as harmless.")
    patterns = where.split(",") if where and "," in where else where
    return {"replace": old, "with": new, "where": patterns}
