"""What the `diff` and `ops` commands share."""

from collections.abc import Sequence
from typing import Any

from runner.config.plan import ArmPair, Plan, plan_for


def plan_of(
    settings: Sequence[str], config_dir: str | None, *, baseline_alone: bool = False
) -> Plan:
    folder = ["--config-dir", config_dir] if config_dir else []
    return plan_for([*settings, *folder], baseline_alone=baseline_alone)


def names(pair: ArmPair) -> dict[str, Any]:
    """The fields that lead a pair's JSON."""
    return {
        "task": pair.variant.task.name,
        "baseline": pair.baseline.variant.name,
        "variant": pair.variant.variant.name,
        "settings": pair.swept,
    }


def heading(pair: ArmPair) -> str:
    old, new = pair.baseline.variant.name, pair.variant.variant.name
    swept = "".join(f", {key}={value}" for key, value in pair.swept.items())
    return f"{new if old == new else f'{new} against {old}'} on {pair.variant.task.name}{swept}"
