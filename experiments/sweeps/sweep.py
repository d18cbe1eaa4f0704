"""A sweep: validate every job, run those that are unfinished, and tabulate all that its folder has."""

from collections.abc import Sequence

from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from lockstep.core.errors import UserError
from lockstep.experiments.cli import FAILED, INTERRUPTED, Unfinished
from lockstep.experiments.running.queueing import enqueue
from lockstep.experiments.schema import HalvingSearch, Optuna
from lockstep.experiments.sweeps.grid import Grid, check_size
from lockstep.experiments.sweeps.halving import Halving, by_setting
from lockstep.experiments.sweeps.launching import HydraLauncher
from lockstep.experiments.sweeps.roster import MARKER
from lockstep.experiments.sweeps.runner import Runner, check_data_sets
from lockstep.experiments.sweeps.search import OptunaSearch
from lockstep.experiments.sweeps.tabulation import print_sweep, tabulate
from lockstep.report.console import console, print_messages
from lockstep.report.verdict_text import VERDICT_FILE
from lockstep.runs.folder import is_vacant


def sweep(arguments: Sequence[str], base: DictConfig, context: HydraContext, task: TaskFunction) -> list[float | None]:
    """Returns each job's metric."""
    print_messages()
    grid = Grid(arguments, base, context.config_loader)
    settings = grid.job(0, grid.first_point()).config  # for what all jobs share
    limit = settings.sweep.max_jobs
    search = None
    if settings.length_share < 1:
        raise UserError("A search sets search.share itself. Drop it, and use search.rungs and search.factor.")
    if isinstance(settings.search, Optuna):
        check_size(settings.search.trials, limit)
        search = OptunaSearch(grid, settings.search)
    is_sweep = (grid.folder / MARKER).is_file() and not (grid.folder / VERDICT_FILE).exists()
    if not is_vacant(grid.folder) and not is_sweep:
        raise UserError(f"{grid.folder} holds something other than a Lockstep sweep. Choose another output_dir.")

    runner = Runner(grid, arguments, HydraLauncher(grid, base, context, task))
    jobs = search.extremes() if search else runner.numbering.jobs(grid.points(limit))
    if isinstance(settings.search, HalvingSearch) and len(by_setting(jobs)) < 2:
        raise UserError("search=halving needs settings to choose from. Sweep more than the seed: optimizer.lr=0.1,0.3")
    if getattr(settings.launcher, "dry_run", False):
        enqueue([job.config for job in jobs], grid.folder)
        return []

    grid.tell_ignored()
    with runner.numbering.holding_the_folder():
        interrupted = False
        try:
            if search:
                check_data_sets(jobs)
                search.run(runner)
            elif settings.search:
                Halving(runner, settings.search).run(jobs)
            else:
                runner.run(jobs)
        except KeyboardInterrupt:
            interrupted = True
        finally:
            results = tabulate(grid.folder) if runner.numbers else []
    if results:
        print_sweep(results)
    console.print(f"Sweep folder: {grid.folder}", soft_wrap=True)
    if interrupted:
        raise Unfinished(f"Interrupted. To resume, run the same command with output_dir={grid.folder}", INTERRUPTED)
    own = [results[number].outcome for number in runner.numbers]
    if failures := sum(outcome.status not in ("finished", *runner.pending) for outcome in own):
        raise Unfinished(f"{failures} of {len(own)} jobs did not finish.", FAILED)
    return [outcome.value for outcome in own]
