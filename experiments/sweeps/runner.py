"""Giving a sweep's jobs to an executor, and keeping the list of them in its folder."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from lockstep.core.environment import redacted
from lockstep.core.errors import UserError
from lockstep.experiments.executors import HydraSetup, Job, Sweep, executor_for
from lockstep.experiments.running.fingerprints import code_conflict
from lockstep.experiments.running.outcome import Outcome
from lockstep.experiments.running.preflight import check_data_sets
from lockstep.experiments.running.resuming import unfinished
from lockstep.experiments.schema import Config
from lockstep.experiments.sweeps.grid import Grid
from lockstep.experiments.sweeps.numbering import Numbering
from lockstep.experiments.sweeps.tabulation import tabulate_after_a_job

log = logging.getLogger("lockstep.sweep")


class Runner:
    def __init__(self, grid: Grid, arguments: Sequence[str], settings: Config, hydra: HydraSetup | None = None) -> None:
        """`settings` are those of any job, for what all of them share."""
        after_job = f"{tabulate_after_a_job.__module__}:{tabulate_after_a_job.__name__}"
        self._sweep = Sweep(grid.folder, grid.overrides, grid.enter, self._note_error, after_job, hydra)
        self._arguments = list(arguments)
        self._told: set[str] = set()  # Hydra's settings that are known to have no effect
        self.executor = executor_for(settings, self._sweep)
        self.numbering = Numbering(grid)
        self.manifest = self.numbering.manifest
        self.numbers: list[int] = []  # of this command's jobs so far
        self.pending: tuple[str, ...] = ()  # the statuses of jobs that are left to a queue

    def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        waiting = unfinished([job.config for job in jobs])
        jobs[0].config.logger.require()
        self._tell_unused(jobs)
        check_data_sets(waiting)
        self.numbers = list(dict.fromkeys(self.numbers + [job.number for job in jobs]))
        self.manifest.overrides = self._arguments
        self._note_error(jobs, None)
        self.manifest.write()
        if len(waiting) < len(jobs):
            log.info(f"{len(jobs) - len(waiting)} of {len(jobs)} jobs have finished already.")
        open_folders = {config.output_dir for config in waiting}
        try:
            if not self.executor.run([replace(job, is_done=job.config.output_dir not in open_folders) for job in jobs]):
                self.pending = ("queued", "running")
        finally:
            self.manifest.write()
        mixed = code_conflict(self.manifest.run_folders())
        if mixed and not jobs[0].config.allow_changed_code:  # an edit has reached the jobs that started after it
            raise UserError(
                f"{mixed} Choose another output_dir or, if that does not matter, add allow_changed_code=true."
            )
        outcomes = Outcome.read_all([job.path for job in jobs])
        for job, outcome in zip(jobs, outcomes, strict=True):
            if (error := self.manifest.jobs[job.number].error) and outcome.status == "finished":
                raise UserError(f"Job {job.number} was refused, and keeps its earlier result. {error}")
        return outcomes

    def _tell_unused(self, jobs: Sequence[Job]) -> None:
        in_use = {name for job in jobs if not self._sweep.hydra_can_start(job) for name in job.hydra_settings}
        if unused := in_use - self._told:
            starter = f"launcher={jobs[0].config.launcher.name}" if self._sweep.hydra else "A verdict"
            if "hydra.job.env_set" in unused:
                raise UserError(f"{starter} cannot give each job its own hydra.job.env_set. Pass the value as a key.")
            log.warning(f"{starter} starts the jobs itself, so these do nothing for them: {', '.join(sorted(unused))}.")
        self._told |= unused

    def _note_error(self, jobs: Sequence[Job], error: str | None) -> None:
        for job in jobs:
            self.manifest.jobs[job.number].error = error and redacted(error)
