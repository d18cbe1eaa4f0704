"""A sweep: validate every job, run those that are unfinished, and tabulate them all."""

import logging
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hydra.core.plugins import Plugins
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from lockstep.core.errors import RankFailed, UserError, describe
from lockstep.experiments.cli import FAILED, INTERRUPTED, Unfinished
from lockstep.experiments.config.conflicts import NO_VALIDATION
from lockstep.experiments.running import ranks
from lockstep.experiments.running.dispatch import run_job
from lockstep.experiments.running.outcome import Outcome
from lockstep.experiments.running.queueing import enqueue
from lockstep.experiments.running.resuming import is_done
from lockstep.experiments.schema.data import Described, Spirals, Synthetic
from lockstep.experiments.sweeps.grid import Grid, Job, check_size
from lockstep.experiments.sweeps.search import OptunaSearch
from lockstep.experiments.sweeps.tabulation import MARKER, keep_roster, label, print_sweep, tabulate
from lockstep.launch import stacks
from lockstep.report.console import console, print_messages
from lockstep.runs.folder import is_vacant, locked

log = logging.getLogger("lockstep.sweep")


def sweep(arguments: Sequence[str], base: DictConfig, context: HydraContext, task: TaskFunction) -> list[float | None]:
    """Returns each job's metric."""
    print_messages()
    grid = Grid(arguments, base, context.config_loader)
    settings = grid.job(0, grid.first_point()).config  # for what all jobs share
    limit, search = settings.sweep.max_jobs, None
    if settings.search:
        check_size(settings.search.trials, limit)
        search = OptunaSearch(grid, settings.search)
    jobs = search.extremes() if search else [grid.job(*numbered) for numbered in enumerate(grid.points(limit))]
    if not is_vacant(grid.folder) and not (grid.folder / MARKER).is_file():
        raise UserError(f"{grid.folder} holds something other than a Lockstep sweep. Choose another output_dir.")

    if getattr(settings.launcher, "dry_run", False):
        enqueue([job.config for job in jobs], grid.folder)
        return []

    with locked(grid.folder):
        runner = _Runner(grid, arguments, base, context, task)
        interrupted = False
        try:
            if search:
                _check_data(jobs)
                search.run(runner.run)
            else:
                runner.run(jobs)
        except KeyboardInterrupt:
            interrupted = True
        results = tabulate(grid.folder) if runner.jobs else []
    if results:
        print_sweep(results)
    console.print(f"Sweep folder: {grid.folder}", soft_wrap=True)
    if interrupted:
        raise Unfinished(f"Interrupted. To resume, run the same command with output_dir={grid.folder}", INTERRUPTED)
    if failures := sum(result.outcome.status not in ("finished", *runner.pending) for result in results):
        raise Unfinished(f"{failures} of {len(results)} jobs did not finish.", FAILED)
    return [result.outcome.value for result in results]


class _Runner:
    def __init__(
        self, grid: Grid, arguments: Sequence[str], base: DictConfig, context: HydraContext, task: TaskFunction
    ) -> None:
        self._grid, self._arguments = grid, list(arguments)
        self.jobs: list[Job] = []
        self.pending: tuple[str, ...] = ()  # the statuses of jobs that are left to a queue
        self._errors: dict[int, str] = {}
        self._hydra_launcher = None
        if not base.hydra.launcher._target_.endswith(".BasicLauncher"):
            self._hydra_launcher = Plugins.instance().instantiate_launcher(context, task, base)

    def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        waiting = [job for job in jobs if not is_done(job.config)]
        jobs[0].config.logger.require()
        _check_data(waiting)
        self.jobs += jobs
        self._keep_roster()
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
            self._keep_roster()
        return Outcome.read_all([Path(job.config.output_dir) for job in jobs])

    def _keep_roster(self) -> None:
        keep_roster(self._grid.folder, self._arguments, [job.point for job in self.jobs], self._errors)

    def _launch(self, jobs: Sequence[Job]) -> None:
        plan = [[jobs[index] for index in stack] for stack in stacks.plan([job.config.plain() for job in jobs])]
        titles = [_title(stack) for stack in plan]
        if jobs and jobs[0].config.launcher.name == "fused":
            lines = "".join(f"\n  {title}" for title in titles)
            log.info(f"Plan: {len(jobs)} jobs in {len(plan)} stack{'s' * (len(plan) > 1)}{lines}")
        for index, (stack, title) in enumerate(zip(plan, titles, strict=True), 1):
            log.info(f"\n[{index}/{len(plan)}] {title}")
            try:
                if not run_job([job.config for job in stack]):
                    raise KeyboardInterrupt
            except Exception as error:
                if not ranks.in_step():
                    raise
                log.warning(str(error) if isinstance(error, UserError | RankFailed) else traceback.format_exc())
                self._errors |= {job.number: describe(error) for job in stack}

    def _launch_through_hydra(self, jobs: Sequence[Job]) -> None:
        """Such a launcher numbers the jobs itself, so it gets them all. A finished one returns at once."""
        assert self._hydra_launcher
        if jobs[0].config.launcher.name in ("fused", "slurm"):
            raise UserError(
                f"launcher={jobs[0].config.launcher.name} runs the jobs itself. Drop either it or hydra/launcher."
            )
        returns = self._hydra_launcher.launch([self._grid.overrides(job.point) for job in jobs], jobs[0].number)
        for job, returned in zip(jobs, returns, strict=True):
            try:
                with suppress(Unfinished):  # its folder says why
                    _ = returned.return_value
            except Exception as error:
                self._errors[job.number] = describe(error)


def _check_data(jobs: Sequence[Job]) -> None:
    """A data set that is missing stops the sweep before its first job, and not at its hundredth."""
    sources = ("name", "root", "path", "_target_")
    stored = {repr([job.config.data.model_dump(by_alias=True).get(k) for k in sources]): job.config for job in jobs}
    for config in stored.values():
        if not isinstance(config.data, Spirals | Synthetic | Described):
            from lockstep.experiments.builders.datasets import build_data

            if build_data(config.data, config.task).val is None and jobs[0].config.search:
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
