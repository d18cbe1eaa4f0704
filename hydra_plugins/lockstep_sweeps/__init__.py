"""Hydra finds sweepers only in `hydra_plugins`. Every Hydra app imports all that is here, so ours loads late."""

from collections.abc import Mapping
from typing import Any

from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class LockstepSweeper(Sweeper):
    def __init__(self, params: Mapping[str, Any] | None = None, max_batch_size: int | None = None) -> None:
        self.params = params or {}
        self.max_batch_size = max_batch_size  # the sweep reads it from the config

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.hydra_context = hydra_context
        self.task_function = task_function
        self.config = config

    def sweep(self, arguments: list[str]) -> None:
        from lockstep.experiments.executors import HydraSetup
        from lockstep.experiments.sweeps.sweeper import sweep_or_judge

        assert self.hydra_context and self.config  # noqa: PT018
        sweep_or_judge(arguments, self.params, HydraSetup(self.hydra_context, self.task_function, self.config))
