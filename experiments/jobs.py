"""Running jobs in this process: claim their folders, build, resume, train."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from experiments.interruption import deferred_signals
from experiments.resuming import is_done
from experiments.schema import Config
from lockstep.errors import UserError
from lockstep.report.console import print_messages, progress
from lockstep.runs.folder import RunFolder, locked
from lockstep.runs.journal import Journal, journal

if TYPE_CHECKING:
    from lockstep.runs.checkpoints import Checkpoint

log = logging.getLogger("lockstep.jobs")

_FEWEST_STEPS_BETWEEN_EVALUATIONS = 500


def run_together(configs: Sequence[Config]) -> bool:
    """Train one job, or several that can share a stack. Their folders tell how they ended; False if interrupted."""
    print_messages()
    with ExitStack() as locks:
        waiting = []
        for config in configs:
            RunFolder(Path(config.output_dir)).config()  # a stranger's folder does not even get a lock file
            locks.enter_context(locked(Path(config.output_dir)))
            if is_done(config):
                log.info(f"{config.output_dir} has finished; there is nothing to do.")
            else:
                waiting.append(config)
        if not waiting:
            return True

        from lockstep.runs.checkpoints import load_checkpoint

        # A kill in the middle of saving a stack leaves its jobs at two steps, and each set goes on from its own.
        jobs = [(config, load_checkpoint(Path(config.output_dir))) for config in waiting]
        jobs.sort(key=_step_of)
        for done, group in groupby(jobs, _step_of):
            with journal() as book:
                if not _train(list(group), max(done, 0), book):
                    return False
    return True


def _step_of(job: tuple[Config, "Checkpoint | None"]) -> int:
    return job[1].step if job[1] else -1


def _train(jobs: Sequence[tuple[Config, "Checkpoint | None"]], done: int, book: Journal) -> bool:
    from experiments.builders import build
    from lockstep.loop import Plan, train
    from lockstep.runs.checkpoints import joined
    from lockstep.runs.recorder import Recorder
    from lockstep.runs.run import Goal, Run

    configs, settings = [config for config, _ in jobs], jobs[0][0].train
    training = build(configs)
    engine, feed = training.engine, training.feed
    last = training.steps if settings.max_steps is None else min(training.steps, settings.max_steps)
    if done > last:
        raise UserError(
            f"{configs[0].output_dir} has taken {done} steps, and this command ends at {last}. "
            "Raise train.epochs or train.max_steps, or choose another output_dir."
        )
    if checkpoints := [checkpoint for _, checkpoint in jobs if checkpoint]:
        engine.load(joined(checkpoints, engine.state()))
        log.info(f"Resuming after step {done}")

    runs = []
    for (config, checkpoint), seeds in zip(jobs, training.seeds, strict=True):
        folder = RunFolder(Path(config.output_dir))
        folder.freeze(config.plain())
        runs.append(Run(folder, seeds, Goal(config.metric, settings.min_accuracy), training.facts, checkpoint))
    book.write_to([run.folder.path for run in runs])
    log.info(f"Training to step {last} in {runs[0].folder.path}{f' and {len(runs) - 1} more' if runs[1:] else ''}")

    epochs_apart = math.ceil(_FEWEST_STEPS_BETWEEN_EVALUATIONS / feed.steps_per_epoch)
    eval_every = settings.eval_every or epochs_apart * feed.steps_per_epoch
    plan = Plan(done, last, settings.log_every, eval_every, settings.checkpoint_every)
    with deferred_signals() as interrupted, progress(done, last) as advance:
        try:
            recorder = Recorder(engine, training.objective, runs, feed.splits(settings.eval_batch_size), advance)
            train(engine, feed.batch, plan, recorder, interrupted)
        except BaseException as error:
            # Ctrl-C also reaches a compiler that is at work, whose death is then no failure of the job's.
            stopped = interrupted() or isinstance(error, KeyboardInterrupt)
            log.debug("Stopped by an error", exc_info=True)
            for run in runs:
                if not run.ended:
                    run.fail("interrupted" if stopped else "failed", describe(error))
            if not stopped:
                raise
        return not interrupted()


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
