"""seedtrial's Hydra sweeper.

Hydra finds a sweeper only under this package name, and every Hydra app in the environment imports
it at start. So it only hands the sweep over, and seedtrial runs it once Hydra has returned.
"""

from dataclasses import dataclass
from typing import Any

from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


@dataclass(frozen=True)
class Sweep:
    context: HydraContext
    config: DictConfig
    overrides: list[str]


class TrialSweeper(Sweeper):
    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self.hydra_context, self.config, self.command = hydra_context, config, task_function

    def sweep(self, arguments: list[str]) -> Any:
        assert self.hydra_context is not None and self.config is not None
        return self.command(Sweep(self.hydra_context, self.config, arguments))
