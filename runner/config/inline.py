"""The parts of a command line that name the code and the change: `--`, `--swap` and the like."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.analysis.errors import InputError
from runner.config.arguments import literal, not_interpolated
from runner.rewriting.rewrite import rewrite_from_text
from runner.rewriting.rewrite_settings import settings_of
from runner.rewriting.variant_files import read_rewrites
from runner.secrets import without_passwords
from runner.tasks.revisions import commit_of

_LONGEST_NAME = 60
NEW_COMMAND = "new_command"
"""The variant's name under --against-command."""
FLAGS = ("--swap", "--against", "--against-command", "--extra-args")


@dataclass(frozen=True)
class Inline:
    rewrites: tuple[dict[str, Any], ...] = ()
    against: str | None = None
    commit: str | None = None
    name: str | None = None
    """Of a variant file that was given by its path."""
    command: tuple[str, ...] = ()
    """The baseline's."""
    extra_args: tuple[str, ...] = ()
    """Each makes a variant."""
    may_change_nothing: bool = False

    @property
    def variants(self) -> dict[str, str | None]:
        """Those that the flags make where none is named, each with its extra arguments."""
        leaves = (
            [name.split(".")[-1] for name in (r["replace"], r["with"])] for r in self.rewrites
        )
        name = (
            self.name
            or "+".join(dict.fromkeys(f"{old}_to_{new}" for old, new in leaves))[:_LONGEST_NAME]
        )
        found: dict[str, str | None] = {}
        for args in self.extra_args:
            words = "_".join(re.findall(r"\w[\w.+-]*", without_passwords(args))) or "args"
            own = "+".join(filter(None, (name, words)))[:_LONGEST_NAME]
            found[f"{own}_{len(found) + 1}" if own in (*found, "baseline") else own] = args
        name = name or ("working_tree" if self.against else NEW_COMMAND if self.command else "")
        return found or ({name: None} if name else {})

    def variant_file(self, *, is_baseline: bool, args: str | None = None) -> dict[str, Any]:
        """What the flags add to an arm's variant file."""
        added: dict[str, Any] = {"against": self.commit, "checkout": is_baseline}
        if is_baseline:
            return added | {"command": list(map(not_interpolated, self.command))}
        added |= {"args": not_interpolated(args)} if args else {}
        return added | ({"rewrites": list(self.rewrites)} if self.rewrites else {})


def _words(flag: str, text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"{flag} {text!r} cannot be split as a shell would: {error}.") from None
    if not words:
        example = "'python old.py'" if flag == "--against-command" else "'--amp'"
        raise InputError(f"{flag} is empty. Write it as in: {flag} {example}")
    return words


def _baselines_command(given: Sequence[str]) -> tuple[str, ...]:
    if len(given) > 1:
        raise InputError("--against-command is given twice, and there is one baseline.")
    words = [
        os.path.expanduser(word) for text in given for word in _words("--against-command", text)
    ]
    if special := {"&&", "|", ";", ">", "||"}.intersection(words):
        raise InputError(
            f"--against-command has no shell to read its {special.pop()}. Use sh -c '...'."
        )
    return ("env", *words) if words and re.match(r"\w+=", words[0]) else tuple(words)


def split_inline(arguments: Sequence[str]) -> tuple[list[str], Inline]:
    """The arguments for Hydra, and the rest."""
    ours, command = split_command(arguments)
    rest, values = [], {flag: list[str]() for flag in FLAGS}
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
    old = _baselines_command(values["--against-command"])
    extra = dict.fromkeys(t for t in values["--extra-args"] if _words("--extra-args", t))
    return rest, Inline(rewrites, against, against and commit_of(against), name, old, tuple(extra))


def split_command(arguments: Sequence[str]) -> tuple[list[str], list[str] | None]:
    if "--" not in arguments:
        return list(arguments), None
    at = arguments.index("--")
    return list(arguments[:at]), list(arguments[at + 1 :])
