"""The answer of `ops`. Its fields are those of `ops --json`. Imports no torch."""

from dataclasses import dataclass

Places = dict[str, int]
"""How often an op comes from each module."""


@dataclass(frozen=True)
class Offender:
    """An op that the target cannot run, with the variants that would remove all or some of it."""

    op: str
    modules: Places
    at_the_price_of: dict[str, list[str]]
    """The other offenders that each such variant would bring."""
    removed_by: list[str]
    reduced_by: list[str]


@dataclass(frozen=True)
class OpsReport:
    ops: dict[str, dict[str, Places]]
    """Under baseline and variant."""
    added: dict[str, Places]
    removed: dict[str, Places]
    unsupported: list[Offender] | None
