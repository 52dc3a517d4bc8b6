"""Sections of the config as typed values, with errors that name the setting."""

import json
import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from runner.analysis.errors import InputError, suggest

OUR_MODELS = "runner.models."

Count = Annotated[int, Field(gt=0, strict=True)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]
Text = Annotated[str, Field(min_length=1)]


def _can_be_split(text: str) -> str:
    shlex.split(text)
    return text


ShellWords = Annotated[str, AfterValidator(_can_be_split)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, protected_namespaces=()
    )


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            yield f"{prefix}{name}", text


SectionT = TypeVar("SectionT", bound=Section)
_ADVICE = {
    "device": "use auto, cpu, cuda or cuda:N. Others, such as Apple's mps, are not supported",
    "workers": "use auto, or 1 to 4096",
}


def parse(
    section: type[SectionT],
    values: Mapping[str, Any],
    masked: Mapping[str, str] | None = None,
    full_key: Callable[[str], str] = str,
) -> SectionT:
    """Validate, turning the first problem into a message that names its key and value.

    `masked` has what to show in place of secret values. `full_key` gives a key as it is typed.
    """
    try:
        return section.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    key = _config_key(values, problem["loc"], missing=problem["type"] == "missing")
    key = key and full_key(key)
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "missing" or (problem["input"] is None and "type" in problem["type"]):
        raise InputError(f"{key} is not set: add {key}=...")
    if problem["type"] == "extra_forbidden":
        known = _field_names(Section)
        raise InputError(f"There is no setting {key}. {suggest(key.split('.')[-1], known)}")
    if isinstance(problem["input"], Mapping):
        raise InputError(f"{key}: {reason}." if key else f"{reason}.")
    value = (masked or {}).get(key, problem["input"])
    if problem["type"] in ("float_type", "int_type") and isinstance(problem["input"], str):
        reason = "it is text. Give a number, without quotes"
    reason = _ADVICE.get(key, reason.replace("Input should", "it should"))
    raise InputError(f"{key}={value} will not work: {reason}.")


def _field_names(section: type[Section]) -> set[str]:
    own = {field.alias or name for name, field in section.model_fields.items()}
    return own.union(*map(_field_names, section.__subclasses__()))


def _config_key(values: Any, location: tuple[int | str, ...], *, missing: bool) -> str:
    """The dotted key of a pydantic location, which also holds the names of union members."""
    parts = []
    for part in location[: -1 if missing else None]:
        if (isinstance(values, Mapping) and part in values) or (
            isinstance(values, list) and isinstance(part, int)
        ):
            parts.append(part)
            values = values[part]  # type: ignore[index]
    return ".".join(map(str, parts + list(location[-1:] if missing else ())))
