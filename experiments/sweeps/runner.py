"""Running a sweep's jobs under its launcher, and keeping the list of them in its folder."""

import logging
import traceback
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from hydra.plugins.launcher import Launcher

from lockstep.core.errors import RankFailed, UserError, describe
from lockstep.experiments.cli import INTERRUPTED, Unfinished
from lockstep.experiments.config.conflicts import NO_VALIDATION
from lockstep.experiments.running import ranks
from lockstep.experiments.running.dispatch import run_job
from lockstep.experiments.running.outcome import Outcome
from lockstep.experiments.running.queueing import enqueue
from lockstep.experiments.running.resuming import unfinished
from lockstep.experiments.schema.data import Described, Spirals, Synthetic
from lockstep.experiments.sweeps.grid import Grid, Job
from lockstep.experiments.sweeps.numbering import Numbering
from lockstep.experiments.sweeps.tabulation import label
from lockstep.experiments.sweeps.values import spelled
from lockstep.launch import stacks

log = logging.getLogger("lockstep.sweep")


class Runner:
    def __init__(self, grid: Grid, arguments: Sequence[str], hydra_launcher: Launcher | None = None) -> None:
        self._grid = grid
        self._arguments = list(arguments)
        self._hydra_launcher = hydra_launcher
        self.numbering = Numbering(grid)
        self._roster = self.numbering.roster
        self.numbers: list[int] = []  # of this command's jobs so far
        self.pending: tuple[str, ...] = ()  # the statuses of jobs that are left to a queue

    def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        open_folders = {config.output_dir for config in unfinished([job.config for job in jobs])}
        waiting = [job for job in jobs if job.config.output_dir in open_folders]
        jobs[0].config.logger.require()
        check_data_sets(waiting)
        self.numbers += [job.number for job in jobs]
        self._roster.overrides = self._arguments
        self._note(jobs, None)
        self._roster.write()
        if len(waiting) < len(jobs):
            log.info(f"{len(jobs) - len(waiting)} of {len(jobs)} jobs have finished already.")
        try:
            if self._hydra_launcher:
                self._launch_through_hydra(jobs)
            elif jobs[0].config.launcher.name != "slurm":
                self._launch(waiting)
            elif not enqueue([job.config for job in jobs], self._grid.folder):
                self.pending = ("queued", "running")
        finally:
            self._roster.write()
        return Outcome.read_all([Path(job.config.output_dir) for job in jobs])

    def _note(self, jobs: Sequence[Job], error: str | None) -> None:
        for job in jobs:
            self._roster.jobs[job.number].error = error

    def _launch(self, jobs: Sequence[Job]) -> None:
        plan = [[jobs[index] for index in stack] for stack in stacks.plan([job.config.plain() for job in jobs])]
        titles = [_title(stack) for stack in plan]
        if jobs and jobs[0].config.launcher.name == "fused":
            lines = "".join(f"\n  {title}" for title in titles)
            log.info(f"Plan: {len(jobs)} jobs in {len(plan)} stack{'s' * (len(plan) > 1)}{lines}")
        for index, (stack, title) in enumerate(zip(plan, titles, strict=True), 1):
            log.info(f"\n[{index}/{len(plan)}] {title}")
            self._grid.enter(stack[0])
            try:
                if not run_job([job.config for job in stack]):
                    raise KeyboardInterrupt
            except Exception as error:
                if not ranks.in_step():
                    raise
                log.warning(str(error) if isinstance(error, UserError | RankFailed) else traceback.format_exc())
                self._note(stack, describe(error))

    def _launch_through_hydra(self, jobs: Sequence[Job]) -> None:
        """Such a launcher numbers the jobs itself, so it gets runs of consecutive numbers, finished or not."""
        assert self._hydra_launcher
        if jobs[0].config.launcher.name in ("fused", "slurm"):
            raise UserError(
                f"launcher={jobs[0].config.launcher.name} runs the jobs itself. Drop either it or hydra/launcher."
            )
        in_order = enumerate(sorted(jobs, key=lambda job: job.number))
        for _, consecutive in groupby(in_order, lambda placed: placed[1].number - placed[0]):
            batch = [job for _, job in consecutive]
            returns = self._hydra_launcher.launch(list(map(self._overrides, batch)), batch[0].number)
            for job, returned in zip(batch, returns, strict=True):
                try:
                    _ = returned.return_value
                except Unfinished as ending:  # its folder says why
                    if ending.args[1] == INTERRUPTED:
                        raise KeyboardInterrupt from ending
                except Exception as error:
                    self._note([job], describe(error))

    def _overrides(self, job: Job) -> list[str]:
        place = {"hydra.sweep.dir": str(self._grid.folder), "hydra.sweep.subdir": job.folder}
        return [*self._grid.overrides(job.point), *(f"{key}={spelled(path)}" for key, path in place.items())]


def check_data_sets(jobs: Sequence[Job]) -> None:
    """A data set that is missing stops the sweep before its first job, and not at its hundredth."""
    sources = ("name", "root", "path", "_target_")
    stored = {repr([job.config.data.model_dump(by_alias=True).get(k) for k in sources]): job.config for job in jobs}
    for config in stored.values():
        if not isinstance(config.data, Spirals | Synthetic | Described):
            from lockstep.experiments.builders.datasets import build_data

            if build_data(config).val is None and jobs[0].config.search:
                raise UserError(NO_VALIDATION)


def _title(stack: Sequence[Job]) -> str:
    first = stack[0]
    if len(stack) == 1:
        obstacle = first.config.launcher.name == "fused" and stacks.obstacle(first.config.plain())
        return f"job {first.number}: {label(first.point)}{f' (alone: {obstacle})' if obstacle else ''}"
    varying = [key for key in first.point if any(job.point[key] != first.point[key] for job in stack)]
    fixed = "".join(f" {key}={value}" for key, value in first.point.items() if key not in varying)
    members = len(stack) * len(first.config.ensemble.members)
    return f"{len(stack)} jobs, {members} members:{fixed} over {', '.join(varying) or 'nothing'}"
