"""The trainer as a job. It claims the folders, builds, resumes and trains, here and on the ranks that follow."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lockstep.core.errors import UserError, describe, machine_errors
from lockstep.experiments.config.zero_settings import zero_settings
from lockstep.experiments.running.agreement import check_same_code, check_shared_folder
from lockstep.experiments.running.fingerprints import (
    check_against_sweep,
    check_data,
    keep_code,
    keep_start,
    project_modules,
)
from lockstep.experiments.running.interruption import deferred_signals
from lockstep.experiments.running.manifest import sweep_of
from lockstep.experiments.running.ranks import run_on_all_ranks
from lockstep.experiments.running.resuming import check_length, effective, kept_settings, unfinished
from lockstep.experiments.schema import Config, Optuna
from lockstep.launch.ranks import heartbeat_in
from lockstep.report.console import print_messages, progress
from lockstep.report.pages import write_run_page
from lockstep.runs.folder import PAGE, TRANSFORMERS, RunFolder, locked
from lockstep.runs.loggers import RunLog, run_log

if TYPE_CHECKING:
    from lockstep.core.world import World
    from lockstep.runs.checkpoints import Checkpoint
    from lockstep.runs.loggers import Logger
    from lockstep.training.assembly import Training
    from lockstep.training.run import Run

log = logging.getLogger("lockstep.jobs")

_MOST_JOBS_WITH_PAGES = 16
_ENDED = ("finished", "interrupted", "diverged", "failed")


def run_together(configs: Sequence[Config]) -> bool:
    """Train one job, or several that can share a stack. Their folders tell how they ended; False if interrupted."""
    print_messages()
    configs[0].logger.require()
    with machine_errors(), ExitStack() as locks:
        for config in configs:
            RunFolder(Path(config.output_dir)).config()  # a stranger's folder does not even get a lock file
            locks.enter_context(locked(Path(config.output_dir)))
        waiting = list(map(effective, unfinished(configs)))
        open_folders = {config.output_dir for config in waiting}
        for finished in (config.output_dir for config in configs if config.output_dir not in open_folders):
            log.info(f"{finished} has finished; there is nothing to do.")
        try:
            alike = groupby(sorted(waiting, key=kept_settings), kept_settings)
            return all(run_on_all_ranks(_resume_and_train, list(jobs)) for _, jobs in alike)
        finally:
            if configs[0].length_share == 1:  # a search knows which of the others go on
                leave_pages(configs)


def leave_pages(configs: Sequence[Config]) -> None:
    """Write report.html for each job that has ended, however it did, unless the sweep is large."""
    search = configs[0].search
    jobs = search.trials if isinstance(search, Optuna) else len(sweep_of(Path(configs[0].output_dir)).jobs)
    if jobs <= _MOST_JOBS_WITH_PAGES:
        for folder in (Path(config.output_dir) for config in configs):
            if RunFolder(folder).summary().get("status") in _ENDED and not (folder / PAGE).exists():
                write_run_page(folder)


def _resume_and_train(world: "World", configs: Sequence[Config]) -> bool:
    from lockstep.runs.checkpoints import load_checkpoint

    check_shared_folder(Path(configs[0].output_dir), world)
    # A kill in the middle of saving a stack leaves its jobs at two steps, and each set goes on from its own.
    with run_log() as train_log:
        jobs = sorted(((config, load_checkpoint(Path(config.output_dir))) for config in configs), key=_step_of)
        if any(steps != list(map(_step_of, jobs)) for steps in world.gather(list(map(_step_of, jobs)))):
            raise UserError(
                f"The ranks find different checkpoints in {configs[0].output_dir}. Use a shared file system."
            )
        return all(_train(list(group), max(done, 0), train_log, world) for done, group in groupby(jobs, _step_of))


def _step_of(job: tuple[Config, "Checkpoint | None"]) -> int:
    return job[1].step if job[1] else -1


def _train(jobs: Sequence[tuple[Config, "Checkpoint | None"]], done: int, train_log: RunLog, world: "World") -> bool:
    from lockstep.core.matmul import fast_fp32_matmuls
    from lockstep.core.torch_private import pause_gc_while_compiling
    from lockstep.experiments.builders import build, introduce
    from lockstep.native.attention import fast_attention
    from lockstep.training.assembly import resume
    from lockstep.training.loop import Plan, steps_between_evaluations, steps_between_logs, train
    from lockstep.training.recorder import Recorder, peak_memory

    configs = [config for config, _ in jobs]
    settings = jobs[0][0].train
    train_log.write_to([])
    training = build(configs, world, resumes=jobs[0][1] is not None)
    check_same_code(configs[0], world)
    if training.execution.compiled:
        pause_gc_while_compiling()
    facts = introduce(configs[0], training, world)
    data_info = training.data.info()
    engine = training.engine
    loader = training.loader
    length = training.steps if settings.max_steps is None else min(training.steps, settings.max_steps)
    last = length
    if (share := configs[0].length_share) < 1:
        last = min(length, max(1, round(length * share)))
        facts |= {"length_share": share}
    for config, checkpoint in jobs:
        folder = RunFolder(Path(config.output_dir))
        check_length(folder, done, last)
        if checkpoint:
            check_data(folder, data_info, checkpoint.notes.get("fingerprint"))
    check_against_sweep(configs[0], data_info)
    if checkpoints := [checkpoint for _, checkpoint in jobs if checkpoint]:
        resume(training, checkpoints)
        log.info(f"Resuming after step {done}")

    modules = project_modules(configs[0])
    runs = [
        _open(*job, seeds, facts, training, data_info, modules, world)
        for job, seeds in zip(jobs, training.seeds, strict=True)
    ]
    train_log.write_to([] if world.rank else [Path(config.output_dir) for config in configs])
    log.info(f"Training to step {last} in {runs[0].name}{f' and {len(runs) - 1} more' if runs[1:] else ''}")

    given = settings.eval_every
    epoch = loader.steps_per_epoch
    if settings.patience and not isinstance(given, int):  # where it stops must not depend on its length
        given = epoch
    validates = training.data.val is not None
    eval_every = steps_between_evaluations(given, epoch, training.steps, length, validates)
    if settings.patience and training.steps // eval_every <= settings.patience:
        log.warning(f"train.patience={settings.patience} is more than this run has room for. Lower train.eval_every.")
    log_every = steps_between_logs(settings.log_every, length)
    plan = Plan(done, last, log_every, eval_every, settings.checkpoint_every, settings.checkpoint_minutes)
    world.gather(None)  # no other rank writes into a folder until rank 0 has marked it as a run's
    with (
        deferred_signals() as interrupted,
        heartbeat_in(Path(configs[0].output_dir), configs[0].launcher.timeout),
        progress(done, last, shown=not world.rank) as advance,
        peak_memory(training.execution.network.device) as peak,
        nullcontext() if training.workload.is_tiny else fast_fp32_matmuls(),  # which adds 4 µs to a small matmul
        nullcontext() if training.workload.is_tiny else fast_attention(),
    ):
        try:
            readings = advance, last, peak, training.trained_on
            recorder = Recorder(engine, training.task, runs, training.splits, *readings, training.batch_world)
            train(engine, loader.batch, plan, recorder, interrupted, world, training.schedulers)
        except BaseException as error:
            # Ctrl-C also reaches a compiler that is at work, whose death is then no failure of the job's.
            stopped = interrupted() or isinstance(error, KeyboardInterrupt)
            log.debug("Stopped by an error", exc_info=True)
            for run in runs:
                if not run.ended:
                    run.fail("interrupted" if stopped else "failed", describe(error))
            if not stopped or world.size > 1:
                raise
            return False
        finally:
            if not world.rank and (later := project_modules(configs[0])) != modules:  # a branch has imported more
                for config in configs:
                    keep_code(RunFolder(Path(config.output_dir)), config, later)
        return not world.any(interrupted())


def _open(
    config: Config,
    resumed: "Checkpoint | None",
    seeds: list[int],
    facts: dict[str, Any],
    training: "Training",
    data_info: dict[str, Any],
    modules: dict[str, Any],
    world: "World",
) -> "Run":
    """Freeze a job's config into its folder, and begin its records."""
    from lockstep.experiments.builders.modules import keep_files
    from lockstep.experiments.builders.reviews import distance_from_unsharded, text_sample
    from lockstep.experiments.builders.starting_weights import keep_hashes, with_normalization
    from lockstep.runs.archive import Archive, FolderArchive
    from lockstep.training.run import Goal, Run

    archive = Archive(Path(config.output_dir), world)
    train = config.train
    goal = Goal(facts["metric"], facts["higher_is_better"], train.patience, train.min_accuracy, train.restores_best)
    if world.rank == 0:
        folder = RunFolder(Path(config.output_dir))
        done = resumed.step if resumed else 0
        folder.begin(with_normalization(config, training.data).plain(), {"status": "running", "steps": done, **facts})
        if not resumed:  # an earlier start may have had other settings
            shutil.rmtree(folder.path / TRANSFORMERS, ignore_errors=True)
            (folder.path / "wandb/id").unlink(missing_ok=True)
            keep_start(folder, config)
        keep_code(folder, config, modules, afresh=not resumed)
        folder.keep("data", data_info)
        keep_hashes(folder, training.data)
        keep_files(config.model, training.data, folder.path / TRANSFORMERS)
        if settings := zero_settings(config, world.size):
            folder.keep("deepspeed", settings)
        archive = FolderArchive(folder, done, _start_logger(config, done), world)
        if config.model.name == "gemm" and config.layout.used:
            goal = replace(goal, review=partial(distance_from_unsharded, config))
        if training.data.task == "language" and not config.objective.target:
            goal = replace(goal, review=partial(text_sample, config, training))
    if config.length_share < 1:  # these are for a job that has had its whole length
        goal = replace(goal, min_accuracy=None, review=None)
    return Run(config.output_dir, archive, seeds, goal, facts, resumed, data_info["fingerprint"])


def _start_logger(config: Config, done: int) -> "Logger | None":
    from lockstep.runs.loggers import Guarded, TensorBoard, WandB

    folder = Path(config.output_dir)
    logger = config.logger
    if logger.name == "tensorboard":
        return Guarded(logger.name, partial(TensorBoard, folder, done))
    if logger.name == "wandb":
        swept = bool(sweep_of(folder).jobs) or (folder.parent / "multirun.yaml").exists()  # as Hydra's sweepers leave
        return Guarded(logger.name, partial(WandB, folder, config.plain(), logger.project, logger.offline, swept))
    return None
