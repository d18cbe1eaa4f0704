"""A sweep: validate every job, run those that are unfinished, and tabulate them all."""

from collections.abc import Sequence

from hydra.core.plugins import Plugins
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from lockstep.core.errors import UserError
from lockstep.experiments.cli import FAILED, INTERRUPTED, Unfinished
from lockstep.experiments.running.queueing import enqueue
from lockstep.experiments.sweeps.grid import Grid, check_size
from lockstep.experiments.sweeps.runner import Runner, check_data_sets
from lockstep.experiments.sweeps.search import OptunaSearch
from lockstep.experiments.sweeps.tabulation import MARKER, print_sweep, tabulate
from lockstep.report.console import console, print_messages
from lockstep.report.verdict_text import VERDICT_FILE
from lockstep.runs.folder import is_vacant, locked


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
    is_sweep = (grid.folder / MARKER).is_file() and not (grid.folder / VERDICT_FILE).exists()
    if not is_vacant(grid.folder) and not is_sweep:
        raise UserError(f"{grid.folder} holds something other than a Lockstep sweep. Choose another output_dir.")

    if getattr(settings.launcher, "dry_run", False):
        enqueue([job.config for job in jobs], grid.folder)
        return []

    grid.tell_ignored()
    with locked(grid.folder):
        is_basic = base.hydra.launcher._target_.endswith(".BasicLauncher")
        runner = Runner(
            grid, arguments, None if is_basic else Plugins.instance().instantiate_launcher(context, task, base)
        )
        interrupted = False
        try:
            if search:
                check_data_sets(jobs)
                search.run(runner.run)
            else:
                runner.run(jobs)
        except KeyboardInterrupt:
            interrupted = True
        results = tabulate(grid.folder) if runner.points else []
    if results:
        print_sweep(results)
    console.print(f"Sweep folder: {grid.folder}", soft_wrap=True)
    if interrupted:
        raise Unfinished(f"Interrupted. To resume, run the same command with output_dir={grid.folder}", INTERRUPTED)
    if failures := sum(result.outcome.status not in ("finished", *runner.pending) for result in results):
        raise Unfinished(f"{failures} of {len(results)} jobs did not finish.", FAILED)
    return [result.outcome.value for result in results]
