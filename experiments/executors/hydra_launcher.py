"""Jobs that one of Hydra's launchers starts: the one that the user has named, or its basic one."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby

from hydra.core.plugins import Plugins
from hydra.plugins.launcher import Launcher

from lockstep.core.errors import UserError, describe
from lockstep.experiments.cli import INTERRUPTED, Unfinished
from lockstep.experiments.config.overrides import spelled
from lockstep.experiments.executors.interface import Job, Stopped, Sweep
from lockstep.experiments.running import ranks


class HydraLauncher:
    def __init__(self, sweep: Sweep) -> None:
        assert sweep.hydra
        self._sweep = sweep
        self._hydra = sweep.hydra

    @cached_property
    def _launcher(self) -> Launcher:
        return Plugins.instance().instantiate_launcher(*self._hydra)

    def run(self, jobs: Sequence[Job]) -> bool:
        """The jobs that are done are launched too, and return at once. They keep the others in one batch."""
        if not self._sweep.hydra_can_start(jobs[0]):
            raise UserError(
                f"launcher={jobs[0].config.launcher.name} runs the jobs itself. Drop either it or hydra/launcher."
            )
        for batch in self._batches(jobs):
            returns = self._launcher.launch(list(map(self._overrides, batch)), batch[0].number)
            for job, returned in zip(batch, returns, strict=True):
                try:
                    _ = returned.return_value
                except Unfinished as ending:
                    if ending.args[1] == INTERRUPTED:
                        raise Stopped from ending
                except Exception as error:
                    if not ranks.in_step():
                        raise
                    self._sweep.note_error([job], describe(error))
        return True

    def _batches(self, jobs: Sequence[Job]) -> Iterator[list[Job]]:
        """A launcher counts on from the first job's number, so a batch has consecutive ones."""
        most = self._hydra.config.hydra.sweeper.max_batch_size or len(jobs)
        in_order = enumerate(sorted(jobs, key=lambda job: job.number))
        for _, batch in groupby(in_order, lambda placed: (placed[1].number - placed[0], placed[0] // most)):
            yield [job for _, job in batch]

    def _overrides(self, job: Job) -> list[str]:
        place = {"hydra.sweep.dir": str(self._sweep.folder), "hydra.sweep.subdir": job.folder}
        rung = [f"++search.share={job.config.length_share}"] if job.config.length_share < 1 else []
        return [*self._sweep.overrides(job.point), *rung, *(f"{key}={spelled(path)}" for key, path in place.items())]
