"""What passes between a worker and the process that runs the user's code."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from runner.config.schema import ExternalArm
from runner.inspection.inquiry import Inquiry
from runner.record.reads import Reads
from runner.record.results import Observed


class Request(BaseModel):
    arm: ExternalArm
    seed: int
    folder: str
    """Receives the reply, and holds the run's own folder."""
    output: str
    """Receives all that is printed, secrets included, and so must not outlive the command."""
    results: str
    variables: dict[str, str | None]
    inquiry: Inquiry | None = None
    """Stop at the first forward pass, and answer this there."""


class Reply(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    returned: dict[str, float] | float | None = None
    refusal: str | None = None
    not_applicable: bool = False
    """The refusal is a `NotApplicableError`."""
    fired: dict[str, dict[str, int]] = Field(default_factory=dict)
    warnings: list[str] = Field(default_factory=list)
    initial_weights: str | None = None
    observed: Observed = Observed()
    reads: Reads | None = None
    inspection: dict[str, Any] | None = None


REPLY, RUN_DIR = "reply.json", "run"
