"""What only a script's or a function's run reports."""

from runner.store.files import Stored
from runner.store.results import Outcome


class Observed(Stored):
    """What was seen of it from outside."""

    random_state: str | None = None
    """A fingerprint of torch's generator at the first forward pass."""
    ops: str | None = None
    final_weights: str | None = None
    trained: bool | None = None
    """Whether any model's weights changed after its first forward pass."""
    label: str | None = None
    """The words printed before the score, which may tell its direction."""
    precision: float = 0.0
    """The unit of the score's last printed digit."""


class CommandDetails(Stored):
    observed: Observed = Observed()


def observed(outcome: Outcome) -> Observed:
    return outcome.details(CommandDetails).observed
