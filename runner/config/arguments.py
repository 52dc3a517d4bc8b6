"""Making a command line, as people type it, fit Hydra's grammar."""

import re
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from runner.analysis.errors import InputError, suggest
from runner.settings import OUR_MODELS

_FLAGS_WITH_VALUE = (
    "--config-dir", "-cd", "--config-name", "-cn", "--cfg", "-c", "--package", "-p",
)  # fmt: skip
_FLAGS = ("--multirun", "-m", "--resolve", "--hydra-help", "--info")
_NAMES = (
    "out", "results", "experiment", "weights", "data.root", "data.images", "data.masks",
    "task.path", "task.metric", "task.item_score", "task.item_id", "task.item_weight",
    "task.item_label", "variant.file",
)  # fmt: skip
_PRESETS = ("ray", "submitit_slurm")  # in conf/launcher; they ask for GPUs
_LITERAL = ("task.args", "task.pattern", "task.score_file", "task.items")


def for_hydra(arguments: Sequence[str]) -> list[str]:
    """Put the flags last, since Hydra refuses one between two overrides, and quote plain text."""
    flags, overrides = [], []
    remaining = iter(arguments)
    for argument in remaining:
        if argument in _FLAGS_WITH_VALUE:
            flags += [argument, next(remaining, "")]
        elif argument.split("=")[0] in _FLAGS + _FLAGS_WITH_VALUE:
            flags.append(argument)
        elif argument.startswith("-"):
            known = (
                *_FLAGS,
                *_FLAGS_WITH_VALUE,
                "--swap",
                "--against",
                "--against-command",
                "--extra-args",
            )
            hint = suggest(argument, (flag for flag in known if flag.startswith("--")))
            raise InputError(f"There is no flag {argument}. Settings are written key=value. {hint}")
        else:
            overrides.append(_override(argument))
    overrides += [f"+launcher={name}" for name in _PRESETS if f"hydra/launcher={name}" in overrides]
    if not any(flag.split("=")[0] in ("--cfg", "-c", "--info") for flag in flags):
        flags.append("--multirun")  # without it, a fault in the config is blamed on the sweep
    else:  # Hydra shows the config of one job, and the seeds are ours to sweep
        overrides = [f"seed={literal(o[5:])}" if o.startswith("seed=") else o for o in overrides]
    return _for_users_model(overrides) + flags


def _for_users_model(overrides: list[str]) -> list[str]:
    """A network of the user's own takes any arguments, and none of ours."""
    given = dict(override.lstrip("+").partition("=")[::2] for override in overrides)
    if "model" in given or given.get("model._target_", OUR_MODELS).startswith(OUR_MODELS):
        return overrides
    return ["model=own", *(re.sub(r"^\+*model\.", "++model.", text) for text in overrides)]


def literal(text: str) -> str:
    """`text` as an override's value, safe from Hydra's grammar and from interpolation."""
    return QuotedString(not_interpolated(text), Quote.single).with_quotes()


def not_interpolated(text: str) -> str:
    return re.sub(r"(\\*)\$\{", lambda match: 2 * match[1] + r"\${", text)


def _override(argument: str) -> str:
    key, equals, value = argument.partition("=")
    if not equals and not argument.startswith("~"):
        raise InputError(
            f"Cannot read {argument!r}. Settings are written key=value, and your own command "
            "goes after --, as in: -- python train.py"
        )
    if equals and key.lstrip("+") in _LITERAL and argument != "task.items=null":
        return f"{key}={literal(value)}"
    if key == "task.inputs" and value != "null":
        globs = (glob.strip(" '\"") for glob in re.sub(r"^\[(.*)\]$", r"\1", value).split(","))
        return f"{key}=[{','.join(literal(glob) for glob in globs if glob)}]"
    try:
        parsed = OverridesParser.create().parse_override(argument)
    except HydraException as error:
        if equals and (key in _NAMES or re.fullmatch(r"[\w .'-]+", value)):
            return f"{key}={literal(value)}"
        raise InputError(
            f"Cannot read {argument!r}: {str(error).splitlines()[0]}. Settings are written "
            "key=value; text with special characters needs inner quotes, as in key='\"a=b\"'."
        ) from None
    if key in _NAMES and not parsed.is_sweep_override():
        if not isinstance(parsed.value(), str | None):  # a folder named 007, or [old]
            return f"{key}={literal(value)}"
    return argument
