"""What Lockstep's sweeper does with a command line: it validates every job, runs them, and tabulates the folder."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.core.utils import env_override

from lockstep.core.equivalence import doubt_about_margin
from lockstep.core.errors import UserError
from lockstep.experiments.cli import FAILED, INTERRUPTED, Unfinished
from lockstep.experiments.config.composition import raw
from lockstep.experiments.config.overrides import meaning, parsed
from lockstep.experiments.executors import HydraSetup
from lockstep.experiments.running.manifest import MANIFEST, bare
from lockstep.experiments.running.preflight import check_data_sets
from lockstep.experiments.schema import Config, HalvingSearch, Optuna
from lockstep.experiments.schema.machine import Slurm
from lockstep.experiments.sweeps.grid import Grid, check_size, with_params
from lockstep.experiments.sweeps.runner import Runner
from lockstep.experiments.sweeps.search import Halving, OptunaSearch, by_setting
from lockstep.experiments.sweeps.tabulation import print_failures, print_sweep, tabulate
from lockstep.experiments.sweeps.verdict.comparison import Comparison
from lockstep.experiments.sweeps.verdict.findings import Findings
from lockstep.experiments.sweeps.verdict.procedure import Axis, Question
from lockstep.report.console import console, print_messages
from lockstep.report.verdict_text import VERDICT_FILE, name_of, print_verdict, read_verdict
from lockstep.runs.folder import PAGE, is_vacant

log = logging.getLogger("lockstep.sweep")

_NAMED = 3  # candidates, in a verdict's last line


def sweep_or_judge(arguments: Sequence[str], params: Mapping[str, Any], hydra: HydraSetup) -> None:
    print_messages()
    variables = raw(hydra.config.hydra.job.env_set)
    with env_override({name: value for name, value in variables.items() if "${" not in value}):  # which all jobs share
        grid = Grid(with_params(arguments, params), hydra.config, hydra.context.config_loader)
        if "verdict" in hydra.config:
            _judge(grid, hydra)
        else:
            _sweep(grid, hydra)


def _sweep(grid: Grid, hydra: HydraSetup) -> None:
    settings = grid.job(0, grid.first_point()).config  # for what all jobs share
    limit = settings.sweep.max_jobs
    search = None
    if settings.length_share < 1:
        raise UserError("A search sets search.share itself. Drop it, and use search.rungs and search.factor.")
    if isinstance(settings.search, Optuna):
        check_size(settings.search.trials, limit)
        search = OptunaSearch(grid, settings.search)
    is_sweep = (grid.folder / MANIFEST).is_file() and not (grid.folder / VERDICT_FILE).exists()
    if not is_vacant(grid.folder) and not is_sweep:
        raise UserError(f"{grid.folder} holds something other than a Lockstep sweep. Choose another output_dir.")

    runner = Runner(grid, grid.arguments, settings, hydra)
    jobs = search.extremes() if search else runner.numbering.jobs(grid.points(limit))
    if isinstance(settings.search, HalvingSearch) and len(by_setting(jobs)) < 2:
        raise UserError("search=halving needs settings to choose from. Sweep more than the seed: optimizer.lr=0.1,0.3")
    if getattr(settings.launcher, "dry_run", False):
        runner.executor.run(jobs)
        return

    grid.tell_ignored()
    with runner.numbering.holding_the_folder():
        interrupted = False
        try:
            if search:
                check_data_sets([job.config for job in jobs])
                search.run(runner)
            elif settings.search:
                Halving(runner, settings.search).run(jobs)
            else:
                runner.run(jobs)
        except KeyboardInterrupt:
            interrupted = True
        finally:
            entries = tabulate(grid.folder) if runner.numbers else []
    if entries:
        print_sweep(entries)
    console.print(f"Sweep folder: {grid.folder}", soft_wrap=True)
    if (grid.folder / PAGE).exists():
        console.print(f"Report: {grid.folder / PAGE}", soft_wrap=True)
    if interrupted:
        raise _interruption(grid.folder)
    statuses = [entries[number].status for number in runner.numbers]
    if failures := sum(status not in ("finished", "stopped", *runner.pending) for status in statuses):
        raise Unfinished(f"{failures} of {len(statuses)} jobs did not finish.", FAILED)


def _judge(given: Grid, hydra: HydraSetup) -> None:
    settings = given.job(0, given.first_point()).config
    question = _question(given, settings)
    if settings.search or hydra.names_a_launcher:
        raise UserError("A verdict chooses and numbers its own jobs. Drop search and hydra/launcher.")
    if isinstance(settings.launcher, Slurm) and (settings.launcher.dry_run or not settings.launcher.wait):
        raise UserError("A verdict adds seeds by the results so far. Add launcher.wait=true, without a dry run.")
    if doubt := doubt_about_margin(question.margin):
        log.warning(doubt)
    seeds = question.seeds
    check_size(question.most_jobs, settings.sweep.max_jobs)

    others = [argument for argument in given.arguments if bare(argument).partition("=")[0] != "seed"]
    grid = Grid([*others, f"seed=range({seeds.start},{seeds.stop})"], hydra.config, hydra.context.config_loader)
    folder = grid.folder
    runner = Runner(grid, given.arguments, settings)
    if not is_vacant(folder) and not (folder / MANIFEST).is_file():
        raise UserError(f"{folder} holds something other than a Lockstep verdict. Choose another output_dir.")

    grid.tell_ignored()
    findings = Findings(question, folder)
    status = "finished"
    with runner.numbering.holding_the_folder():
        if set(map(bare, runner.manifest.keys)) - set(map(bare, grid.swept)):
            raise UserError(f"{folder} holds a sweep over other keys. Choose another output_dir.")
        try:
            Comparison(findings, runner.numbering.jobs, runner.run).run()
        except KeyboardInterrupt:
            status = "interrupted"
        if runner.numbers:
            findings.write(status)
            print_failures(tabulate(folder))
    if status == "interrupted":
        raise _interruption(folder)
    report = read_verdict(folder)
    print_verdict(report)
    console.print(f"Verdict folder: {folder}\nReport: {folder / PAGE}", soft_wrap=True)
    if missed := [each for each in report["candidates"] if each["outcome"] not in ("same", "better")]:
        named = [f"{name_of(report, each)} is {each['outcome']}" for each in missed[:_NAMED]]
        rest = f"; and {len(missed) - _NAMED} more are worse or undecided" if missed[_NAMED:] else ""
        raise Unfinished(f"{'; '.join(named)}{rest}.", FAILED)


def _question(grid: Grid, settings: Config) -> Question:
    """One swept key is compared. Any other is named by `verdict.across` or `verdict.tune`."""
    verdict = settings.verdict
    assert verdict
    swept = {bare(key): _axis(key, override, settings.sweep.max_jobs) for key, override in grid.swept.items()}
    if "seed" in swept:
        raise UserError("A verdict adds seeds itself. Give only the first as seed, and the most as verdict.max_seeds.")
    if verdict.rescore is True and settings.script.command and settings.precision.name != "fp32":
        raise UserError("verdict.rescore=true scores a script unquantised. Make fp32 the baseline, or drop it.")
    if verdict.across and bare(verdict.across) == bare(verdict.tune or ""):
        raise UserError(f"verdict.across and verdict.tune both name {verdict.tune}. Drop one.")
    for name, key in (("across", verdict.across), ("tune", verdict.tune)):
        if key and bare(key) not in swept:
            whole = next((other for other in swept if other.endswith(f".{bare(key)}")), None)
            fix = f"Write verdict.{name}={whole}." if whole else f"Add {key}=A,B,C."
            raise UserError(f"verdict.{name} names {key}, which this command does not sweep. {fix}")
    across, tuned = (swept.pop(bare(key or ""), Axis()) for key in (verdict.across, verdict.tune))
    if not swept:
        found = "no other" if across.key or tuned.key else "none"
        raise UserError(
            f"A verdict compares the values of one key, and this command sweeps {found}. "
            "List the baseline and then the candidates, as in precision=fp32,fp8."
        )
    if len(swept) > 1:
        raise UserError(
            f"A verdict compares the values of one key, and this command sweeps {' and '.join(swept)}. "
            "For a verdict at each value of another, name it as verdict.across. To take its best, as verdict.tune."
        )
    if tuned.is_numeric and len(tuned.values) < 3 and 0 not in tuned.values.values():
        raise UserError(f"Of two values of {verdict.tune}, the better is at the edge of the grid. Give three or more.")
    seeds = range(settings.seed, settings.seed + verdict.max_seeds)
    (compared,) = swept.values()
    return Question(compared, verdict.margin, seeds, across, tuned, verdict.tuning_seeds if tuned.key else 0)


def _axis(key: str, override: Override, limit: int) -> Axis:
    if not override.is_discrete_sweep():
        raise UserError(f"{key} is an interval. List the baseline and then the candidates, or the values to try.")
    values = list(itertools.islice(override.sweep_string_iterator(), limit + 1))
    if len(set(map(meaning, values))) < len(values):
        raise UserError(f"{override.input_line} has a value twice. Give each once.")
    return Axis(key, {value: parsed(value) for value in values})


def _interruption(folder: Path) -> Unfinished:
    return Unfinished(f"Interrupted. To resume, run the same command with output_dir={folder}", INTERRUPTED)
