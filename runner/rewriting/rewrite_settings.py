"""A rewrite as a variant's file has it."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from pydantic import Field, GetCoreSchemaHandler, model_validator
from pydantic_core import core_schema

from runner.rewriting.rewrite import Rewrite
from runner.settings import Section, Text, parse

_ALWAYS_STORED = ("function", "module", "where")


class RewriteSettings(Section):
    function: Text | None = None
    module: Text | None = None
    either: Text | None = Field(None, alias="replace")
    replacement: Text = Field(alias="with")
    where: Text | tuple[Text, ...] | None = None
    excepting: Text | tuple[Text, ...] | None = Field(None, alias="except")
    when: Literal["always", "grad", "no_grad"] | None = None
    in_replacements: bool = False

    @model_validator(mode="after")
    def _names_one_target(self) -> "RewriteSettings":
        if [self.function, self.module, self.either].count(None) != 2:
            raise ValueError("a rewrite names exactly one of function and module, or replace")
        return self


def parse_rewrite(settings: Mapping[str, Any], full_key: Callable[[str], str] = str) -> Rewrite:
    return Rewrite(**vars(parse(RewriteSettings, settings, full_key=full_key)))


def settings_of(rewrite: Rewrite) -> dict[str, Any]:
    """The options that format 1 lacked are left out where unused, as stored results have it."""
    settings = RewriteSettings.model_construct(**vars(rewrite)).model_dump(
        mode="json", by_alias=True
    )
    return {k: v for k, v in settings.items() if v or k in _ALWAYS_STORED}


def rewrite_schema(handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
    """Makes `Rewrite` a type that a section's field can have."""

    def validate(value: Any, as_settings: Callable[[Any], RewriteSettings]) -> Rewrite:
        return value if isinstance(value, Rewrite) else Rewrite(**vars(as_settings(value)))

    return core_schema.no_info_wrap_validator_function(
        validate,
        handler.generate_schema(RewriteSettings),
        serialization=core_schema.plain_serializer_function_ser_schema(settings_of),
    )
