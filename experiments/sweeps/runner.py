"""Running a sweep's jobs under its launcher, and keeping the list of them in its folder."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lockstep.core.environment import redacted
from lockstep.core.errors import UserError, describe
from lockstep.experiments.config.conflicts import NO_VALIDATION
from lockstep.experiments.running import ranks
from lockstep.experiments.running.dispatch import run_job, tell_failure
from lockstep.experiments.running.outcome import Outcome
from lockstep.experiments.running.queueing import enqueue
from lockstep.experiments.running.resuming import unfinished
from lockstep.experiments.running.same_code import conflict
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.data import Described, Spirals, Synthetic
from lockstep.experiments.schema.machine import Fused
from lockstep.experiments.sweeps.grid import Grid, SweepJob
from lockstep.experiments.sweeps.launching import HydraLauncher
from lockstep.experiments.sweeps.numbering import Numbering
from lockstep.experiments.sweeps.tabulation import label
from lockstep.launch import stacks
from lockstep.launch.dist_env import dist_env

if TYPE_CHECKING:
    from lockstep.training.workload import Workload

log = logging.getLogger("lockstep.sweep")


class Runner:
    def __init__(self, grid: Grid, arguments: Sequence[str], hydra_launcher: HydraLauncher | None = None) -> None:
        self._grid = grid
        self._arguments = list(arguments)
        self._hydra_launcher = hydra_launcher
        self._told: set[str] = set()  # Hydra's settings that are known to have no effect
        self._workloads: dict[str, Workload | None] = {}  # by what the jobs of a stack share
        self.numbering = Numbering(grid)
        self._roster = self.numbering.roster
        self.numbers: list[int] = []  # of this command's jobs so far
        self.pending: tuple[str, ...] = ()  # the statuses of jobs that are left to a queue

    def run(self, jobs: Sequence[SweepJob]) -> list[Outcome]:
        open_folders = {config.output_dir for config in unfinished([job.config for job in jobs])}
        waiting = [job for job in jobs if job.config.output_dir in open_folders]
        jobs[0].config.logger.require()
        self._tell_unused(jobs)
        check_data_sets(waiting)
        self.numbers = list(dict.fromkeys(self.numbers + [job.number for job in jobs]))
        self._roster.overrides = self._arguments
        self._note(jobs, None)
        self._roster.write()
        if len(waiting) < len(jobs):
            log.info(f"{len(jobs) - len(waiting)} of {len(jobs)} jobs have finished already.")
        try:
            if self._hydra_launcher and self._hydra_launcher.is_named:
                self._launch_through_hydra(jobs)  # with the finished ones, which keep the others in one batch
            elif jobs[0].config.launcher.name != "slurm":
                self._launch(waiting)
            elif not enqueue([job.config for job in jobs], self._grid.folder):
                self.pending = ("queued", "running")
        finally:
            self._roster.write()
        mixed = conflict(self._grid.folder / job.folder for job in self._roster.jobs)
        if mixed and not jobs[0].config.allow_changed_code:  # an edit has reached the jobs that started after it
            raise UserError(
                f"{mixed} Choose another output_dir or, if that does not matter, add allow_changed_code=true."
            )
        outcomes = Outcome.read_all([Path(job.config.output_dir) for job in jobs])
        for job, outcome in zip(jobs, outcomes, strict=True):
            if (error := self._roster.jobs[job.number].error) and outcome.status == "finished":
                raise UserError(f"Job {job.number} was refused, and keeps its earlier result. {error}")
        return outcomes

    def _can_use_hydra(self, job: SweepJob) -> bool:
        return self._hydra_launcher is not None and job.config.launcher.name not in ("fused", "slurm")

    def _tell_unused(self, jobs: Sequence[SweepJob]) -> None:
        unused = {name for job in jobs if not self._can_use_hydra(job) for name in job.hydra_settings} - self._told
        if unused:
            starter = f"launcher={jobs[0].config.launcher.name}" if self._hydra_launcher else "A verdict"
            if "hydra.job.env_set" in unused:
                raise UserError(f"{starter} cannot give each job its own hydra.job.env_set. Pass the value as a key.")
            log.warning(f"{starter} starts the jobs itself, so these do nothing for them: {', '.join(sorted(unused))}.")
        self._told |= unused

    def _note(self, jobs: Sequence[SweepJob], error: str | None) -> None:
        for job in jobs:
            self._roster.jobs[job.number].error = error and redacted(error)

    def _launch(self, jobs: Sequence[SweepJob]) -> None:
        plan = [[jobs[index] for index in stack] for stack in stacks.plan([job.config.plain() for job in jobs])]
        if jobs[1:] and all(_is_parallel(job.config) for job in jobs):
            self._divide_and_run(plan)
            return
        if not jobs or jobs[0].config.launcher.name != "fused":
            self._run_here(plan)
            return
        lines = "".join(f"\n  {_title(stack)}" for stack in plan)
        log.info(f"Plan: {len(jobs)} job{'s' * (len(jobs) > 1)} in {len(plan)} stack{'s' * (len(plan) > 1)}{lines}")
        own = dist_env()
        if count := own.size if own else jobs[0].config.launcher.ranks:
            cause = "your own launcher has started them" if own else f"launcher.nproc={count}"
            log.info(f"Using {count} rank{'s' * (count > 1)} for each stack, as {cause}.")
            self._run_here(plan)
        else:
            self._divide_and_run(plan)

    def _divide_and_run(self, plan: list[list[SweepJob]]) -> None:
        from lockstep.experiments.running.in_processes import run_in_processes  # these import torch
        from lockstep.experiments.sweeps.dividing import divide, estimate, is_on_cpu

        known = []
        others = []
        for stack in plan:
            self._grid.enter(stack[0])
            form = stacks.shared(stack[0].config.plain())
            if form not in self._workloads:
                self._workloads[form] = estimate(stack[0].config)
            if workload := self._workloads[form]:
                known.append((stack, workload))
            else:
                others.append(stack)
        if not any(is_on_cpu(stack[0].config) for stack in plan):
            log.info("Using one process, as the jobs share one device.")
        self._run_here(others)
        if not known:
            return
        division = divide(known)
        parts = division.parts
        log.info(division.explanation)
        if division.processes == 1:
            self._run_here(parts)
            return

        def begin(index: int) -> None:
            log.info(f"[{index + 1}/{len(parts)}] {_title(parts[index])}")
            self._grid.enter(parts[index][0])

        log.info("Only the first process prints its progress. Each job's own is in its train.log.\n")
        configs = [[job.config for job in part] for part in parts]
        launcher = configs[0][0].launcher
        restarts = launcher.max_restarts if isinstance(launcher, Fused) else 0
        for index, error in run_in_processes(configs, division.processes, division.fork, begin, restarts):
            self._note(parts[index], error)

    def _run_here(self, plan: Sequence[Sequence[SweepJob]]) -> None:
        for index, stack in enumerate(plan, 1):
            log.info(f"\n[{index}/{len(plan)}] {_title(stack)}")
            if stack[0].hydra_settings and self._can_use_hydra(stack[0]):
                self._launch_through_hydra(stack)
                continue
            self._grid.enter(stack[0])
            try:
                if not run_job([job.config for job in stack]):
                    raise KeyboardInterrupt
            except Exception as error:
                if not ranks.in_step():
                    raise
                self._note(stack, tell_failure(error))

    def _launch_through_hydra(self, jobs: Sequence[SweepJob]) -> None:
        assert self._hydra_launcher
        if not self._can_use_hydra(jobs[0]):
            raise UserError(
                f"launcher={jobs[0].config.launcher.name} runs the jobs itself. Drop either it or hydra/launcher."
            )
        for job, error in self._hydra_launcher.launch(jobs):
            self._note([job], describe(error))


def _is_parallel(config: Config) -> bool:
    """Whether this is a verdict's job that may get a process of its own."""
    return bool(config.verdict and config.verdict.parallel) and config.launcher.name == "local" and not dist_env()


def check_data_sets(jobs: Sequence[SweepJob]) -> None:
    """A data set that is missing stops the sweep before its first job, and not at its hundredth."""
    sources = ("name", "root", "path", "_target_")
    stored = {repr([job.config.data.model_dump(by_alias=True).get(k) for k in sources]): job.config for job in jobs}
    for config in stored.values():
        if not isinstance(config.data, Spirals | Synthetic | Described):
            from lockstep.experiments.builders.datasets import build_data

            if build_data(config).val is None and jobs[0].config.search:
                raise UserError(NO_VALIDATION)


def _title(stack: Sequence[SweepJob]) -> str:
    first = stack[0]
    if len(stack) == 1:
        obstacle = first.config.launcher.name == "fused" and stacks.obstacle(first.config.plain())
        return f"job {first.number}: {label(first.point)}{f' (alone: {obstacle})' if obstacle else ''}"
    varying = [key for key in first.point if any(job.point[key] != first.point[key] for job in stack)]
    fixed = "".join(f" {key}={value}" for key, value in first.point.items() if key not in varying)
    members = len(stack) * len(first.config.ensemble.members)
    return f"{len(stack)} jobs, {members} members:{fixed} over {', '.join(varying) or 'nothing'}"
