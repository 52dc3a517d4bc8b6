"""The config as typed, checked values."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from runner.analysis.errors import InputError, suggest

OUR_MODELS = "runner.models."

Count = Annotated[int, Field(gt=0, strict=True)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]
Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, protected_namespaces=()
    )


class Rewrite(Section):
    function: Text | None = None
    module: Text | None = None
    replacement: Text = Field(alias="with")
    where: Text | tuple[Text, ...] | None = None

    @model_validator(mode="after")
    def _names_one_target(self) -> "Rewrite":
        if (self.function is None) == (self.module is None):
            raise ValueError("a rewrite names exactly one of function and module")
        return self

    @property
    def target(self) -> str:
        return self.function or self.module or ""

    @property
    def label(self) -> str:
        return f"{self} in {self.where}" if self.where else str(self)

    def __str__(self) -> str:
        return f"{self.target} -> {self.replacement}"


class Variant(Section):
    name: str
    description: str = ""
    rewrites: tuple[Rewrite, ...] = ()
    args: str = ""


class Recipe(Section):
    steps: Annotated[Count, Field(le=10**8)]
    batch_size: Annotated[Count, Field(le=65536)]
    lr: Positive
    weight_decay: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    crop: Annotated[Count, Field(le=8192)]
    flip: bool
    channels_last: bool | None
    tf32: bool
    deterministic: bool
    stream: Annotated[int, Field(ge=0)]
    ulp_noise: bool


class SyntheticData(Section):
    name: Literal["synthetic"]
    side: Annotated[Count, Field(ge=8)]
    train_items: Count
    test_items: Count


class FolderData(Section):
    name: Literal["folder"]
    root: Text
    images: Text | None
    masks: Text | None
    ignore_index: int | tuple[int, int, int] | None
    max_side: Annotated[Count, Field(ge=8)]
    side: Annotated[Count, Field(ge=8)]
    test_fraction: Annotated[float, Field(gt=0, lt=1)]


class LoopTask(Section):
    """A task that our training loop runs."""

    name: Literal["unet", "video"]
    inputs: Text | tuple[Text, ...] | None

    @property
    def metric(self) -> str:
        return "miou" if self.name == "unet" else "accuracy"


class ExternalTask(Section):
    """A task that the user's own code runs."""

    metric: Text | None
    direction: Literal["max", "min"] | None
    inputs: Text | tuple[Text, ...] | None


class FunctionTask(ExternalTask):
    name: Literal["function"]
    train: Text


class ScriptTask(ExternalTask):
    name: Literal["script"]
    path: Text
    args: str
    pattern: Text | None


class BaseArm(Section):
    variant: Variant
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
    threads: Annotated[Count, Field(le=1024)]
    timeout: Annotated[Positive, Field(le=1e8)]
    masked: dict[str, str] = Field(default_factory=dict)
    """What to show for each key whose value may be a secret: from the environment, or a URI."""

    def flat(self) -> dict[str, str]:
        """Every setting by its dotted key."""
        return dict(flatten(self.model_dump(by_alias=True, exclude={"masked"})))


class LoopArm(BaseArm):
    task: LoopTask
    size: str
    data: Annotated[SyntheticData | FolderData, Field(discriminator="name")]
    model: dict[str, Any]
    train: Recipe
    apply: Literal["training", "inference"]
    weights: Text | None
    stack: Annotated[Count, Field(le=1024)]

    @property
    def users_model(self) -> bool:
        return not str(self.model.get("_target_")).startswith(OUR_MODELS)

    @property
    def users_code(self) -> bool:
        names = (name for r in self.variant.rewrites for name in (r.target, r.replacement))
        return self.users_model or not all(n.startswith((OUR_MODELS, "torch.")) for n in names)


class ExternalArm(BaseArm):
    task: Annotated[ScriptTask | FunctionTask, Field(discriminator="name")]

    @property
    def users_code(self) -> bool:
        return True

    @property
    def arguments(self) -> list[str]:
        """A script's arguments, with {seed} and {run_dir} still in them."""
        own = self.task.args if isinstance(self.task, ScriptTask) else ""
        return [*shlex.split(own), *shlex.split(self.variant.args)]

    @model_validator(mode="after")
    def _text_can_be_read(self) -> "ExternalArm":
        if isinstance(self.task, ScriptTask):
            try:
                re.compile(self.task.pattern or "")
                _ = self.arguments
            except re.error as error:
                raise ValueError(
                    f"task.pattern={self.task.pattern} is not valid: {error}"
                ) from None
            except ValueError as error:
                raise ValueError(
                    f"task.args or the variant's args cannot be split: {error}"
                ) from None
        return self


Arm = LoopArm | ExternalArm
"""One task under one variant: all that a worker needs to train any seed of it."""


class Settings(Section):
    """What holds for a whole trial, and cannot change a score."""

    baseline: Text
    margin: Positive | None
    alpha: Annotated[float, Field(ge=1e-6, lt=0.5)]
    stop: Literal["all", "early"]
    require: Literal["equivalent", "not_worse"] | None
    workers: Annotated[Count, Field(le=4096)] | Literal["auto"]
    fresh: bool
    out: Text | None
    results: Text
    experiment: Annotated[Text, Field(max_length=200)]

    @model_validator(mode="after")
    def _require_has_a_margin(self) -> "Settings":
        if self.require and self.margin is None:
            raise ValueError(
                f"require={self.require} needs an explicit margin: the gap that matters to you, "
                "in the metric's units, such as margin=0.01"
            )
        return self


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            yield f"{prefix}{name}", text


SectionT = TypeVar("SectionT", bound=Section)
_ADVICE = {"device": "use auto, cpu, cuda or cuda:N", "workers": "use auto, or 1 to 4096"}


def parse(
    section: type[SectionT], values: Mapping[str, Any], masked: Mapping[str, str] | None = None
) -> SectionT:
    """Validate, turning the first problem into a message that names its key and value."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    key = _config_key(values, problem["loc"], missing=problem["type"] == "missing")
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "missing" or (problem["input"] is None and "type" in problem["type"]):
        raise InputError(f"{key} is not set: add {key}=...")
    if problem["type"] == "extra_forbidden":
        known = {f.alias or n for s in Section.__subclasses__() for n, f in s.model_fields.items()}
        raise InputError(f"There is no setting {key}. {suggest(key.split('.')[-1], known)}")
    if isinstance(problem["input"], Mapping):
        raise InputError(f"{key}: {reason}." if key else f"{reason}.")
    value = (masked or {}).get(key, problem["input"])
    if problem["type"] in ("float_type", "int_type") and isinstance(problem["input"], str):
        reason = "it is text. Give a number, without quotes"
    reason = _ADVICE.get(key, reason.replace("Input should", "it should"))
    raise InputError(f"{key}={value} will not work: {reason}.")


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
