"""Jobs that one of Hydra's launchers starts: the one that the user has named, or its basic one."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import groupby

from hydra.core.plugins import Plugins
from hydra.core.utils import env_override
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from lockstep.experiments.cli import INTERRUPTED, Unfinished
from lockstep.experiments.config.composition import raw
from lockstep.experiments.running import ranks
from lockstep.experiments.sweeps.grid import Grid, SweepJob
from lockstep.experiments.sweeps.values import spelled


def names_a_launcher(base: DictConfig) -> bool:
    return not base.hydra.launcher._target_.endswith(".BasicLauncher")


def shared_environment(base: DictConfig) -> AbstractContextManager[None]:
    """Sets those variables of hydra.job.env_set that are the same for all jobs."""
    variables = raw(base.hydra.job.env_set)
    return env_override({name: value for name, value in variables.items() if "${" not in value})


class HydraLauncher:
    def __init__(self, grid: Grid, base: DictConfig, context: HydraContext, task: TaskFunction) -> None:
        self._grid = grid
        self._base = base
        self._context = context
        self._task = task
        self.is_named = names_a_launcher(base)

    @cached_property
    def _launcher(self) -> Launcher:
        return Plugins.instance().instantiate_launcher(self._context, self._task, self._base)

    def launch(self, jobs: Sequence[SweepJob]) -> Iterator[tuple[SweepJob, Exception]]:
        """Gives the errors that the jobs' folders may not know of."""
        for batch in self._batches(jobs):
            returns = self._launcher.launch(list(map(self._overrides, batch)), batch[0].number)
            for job, returned in zip(batch, returns, strict=True):
                try:
                    _ = returned.return_value
                except Unfinished as ending:
                    if ending.args[1] == INTERRUPTED:
                        raise KeyboardInterrupt from ending
                except Exception as error:
                    if not ranks.in_step():
                        raise
                    yield job, error

    def _batches(self, jobs: Sequence[SweepJob]) -> Iterator[list[SweepJob]]:
        """A launcher counts on from the first job's number, so a batch has consecutive ones."""
        most = self._base.hydra.sweeper.max_batch_size or len(jobs)
        in_order = enumerate(sorted(jobs, key=lambda job: job.number))
        for _, batch in groupby(in_order, lambda placed: (placed[1].number - placed[0], placed[0] // most)):
            yield [job for _, job in batch]

    def _overrides(self, job: SweepJob) -> list[str]:
        place = {"hydra.sweep.dir": str(self._grid.folder), "hydra.sweep.subdir": job.folder}
        rung = [f"++search.share={job.config.length_share}"] if job.config.length_share < 1 else []
        return [*self._grid.overrides(job.point), *rung, *(f"{key}={spelled(path)}" for key, path in place.items())]
