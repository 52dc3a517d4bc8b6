"""A command that takes an answer further."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class NextStep:
    purpose: str
    """Completes "Next, ...": for example "to find the layer at fault"."""
    arguments: str
    """What follows `seedtrial`, quoted for a shell."""

    @property
    def command(self) -> str:
        return f"seedtrial {self.arguments}"

    def to_dict(self) -> dict[str, str]:
        return {"purpose": self.purpose, "command": self.command}


def example_margin(score: float) -> tuple[str, str]:
    """The power of ten nearest to 1% of the score, and the purpose of a command that has it."""
    margin = f"{10.0 ** round(math.log10(abs(score) or 1) - 2):g}"
    return margin, f"for a verdict (replace {margin} by the smallest gap that matters to you)"
