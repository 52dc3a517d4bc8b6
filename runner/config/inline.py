"""The parts of a command line that name the code and the change: `--`, `--swap` and `--against`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.analysis.errors import InputError
from runner.config.arguments import literal
from runner.rewriting.rewrite import rewrite_from_text
from runner.rewriting.rewrite_settings import settings_of
from runner.rewriting.variant_files import read_rewrites
from runner.tasks.revisions import commit_of

_LONGEST_NAME = 60


@dataclass(frozen=True)
class Inline:
    rewrites: tuple[dict[str, Any], ...] = ()
    against: str | None = None
    commit: str | None = None
    name: str | None = None
    """Of a variant file that was given by its path."""

    @property
    def variant_name(self) -> str | None:
        """For the variant that the flags make, where none is named."""
        if self.name:
            return self.name
        leaves = (
            [name.split(".")[-1] for name in (r["replace"], r["with"])] for r in self.rewrites
        )
        name = "+".join(dict.fromkeys(f"{old}_to_{new}" for old, new in leaves))[:_LONGEST_NAME]
        return name or ("working_tree" if self.against else None)

    def variant_file(self, *, is_baseline: bool) -> dict[str, Any]:
        """What the flags add to an arm's variant file."""
        rewrites = {"rewrites": list(self.rewrites)} if self.rewrites and not is_baseline else {}
        return rewrites | {"against": self.commit, "checkout": is_baseline}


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
    rewrites, name = tuple(map(rewrite_from_text, values["--swap"])), None
    for text in [text for text in rest if re.fullmatch(r"variant=.*\.ya?ml", text)]:
        if os.path.isfile(path := Path(text.removeprefix("variant="))) or os.sep in text:
            rest.remove(text)
            own = (settings_of(one) for one in read_rewrites(path))
            rewrites, name = (*rewrites, *own), "ported" if path.stem == "variant" else path.stem
    return rest, Inline(rewrites, against, against and commit_of(against), name)


def split_command(arguments: Sequence[str]) -> tuple[list[str], list[str] | None]:
    if "--" not in arguments:
        return list(arguments), None
    at = arguments.index("--")
    return list(arguments[:at]), list(arguments[at + 1 :])
