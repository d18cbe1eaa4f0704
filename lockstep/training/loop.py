"""The only training loop, and the intervals at which it evaluates and logs where the user has named none."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from lockstep.core.batch import Batch
from lockstep.core.world import ALONE, World
from lockstep.engines.engine import Engine
from lockstep.optim.scheduled import Schedulers
from lockstep.training.recorder import Recorder

LONGEST_LOG_INTERVAL = 100
_VALIDATIONS = 20  # of a short run, at least, if it has as many epochs
_VALIDATIONS_IN_FEW_EPOCHS = 10
_TESTS = 4  # of a short run that has no validation split
_LOGGED_POINTS = 30
_ROUND_INTERVALS = (LONGEST_LOG_INTERVAL, 50, 20, 10, 5, 2, 1)


@dataclass(frozen=True)
class Plan:
    """In steps, counted from 1. `done` of them were taken before."""

    done: int
    last: int
    log_every: int
    eval_every: int
    checkpoint_every: int
    checkpoint_minutes: float | None = None  # the longest that work stays unsaved, to within a step


def train(
    engine: Engine,
    batch_of: Callable[[int], Batch],
    plan: Plan,
    recorder: Recorder,
    interrupted: Callable[[], bool],
    world: World = ALONE,
    schedulers: Schedulers | None = None,
) -> None:
    """Train until the last step or an interruption, or until every run has stopped early or diverged.

    The host reads from the device only at steps that log, evaluate or save. A member that diverges between them is
    frozen by the engine, and found here a little later. A signal or the clock of any rank counts for all.
    """
    if not recorder.finish_stopped(plan.done):  # a run may have been killed as it stopped
        return
    for step in range(plan.done + 1, plan.last + 1):
        last = step == plan.last
        log = last or step % plan.log_every == 0
        batch = batch_of(step)
        metrics = engine.step(batch, step, observe=log)
        recorder.count(batch.shard.total)
        if schedulers:
            schedulers.after(step, recorder.validation_scores)

        signalled, overdue = world.any_each(interrupted(), recorder.is_overdue(plan.checkpoint_minutes))
        stop = signalled and not last
        evaluate = step % plan.eval_every == 0
        save = stop or ((overdue or step % plan.checkpoint_every == 0) and not last)
        if (log or evaluate or save) and not recorder.check_divergence(batch_of):
            return
        if log:
            recorder.log(step, metrics)
        if evaluate:
            recorder.evaluate(step)
            if not last and not recorder.finish_stopped(step):
                return
        if save:
            recorder.save(step)
        if stop:
            recorder.interrupt(step)
            return
    recorder.finish(plan.last)


def steps_between_evaluations(
    given: int | Literal["auto"] | None, epoch: int, steps: int, last: int, validates: bool
) -> int:
    """`epoch` and the schedule's `steps` are lengths in steps. `last` is lower where the run is to stop early."""
    if isinstance(given, int):
        return given
    longest = math.ceil(500 / epoch) * epoch
    if given is None:
        return longest
    if not validates:  # the test scores choose nothing, so they get little time
        return min(longest, math.ceil(max(100, steps // _TESTS) / epoch) * epoch)
    # A run that stops on the way validates where the whole run would, unless that leaves it too few.
    length = steps if 4 * last >= steps else last
    if length < _VALIDATIONS_IN_FEW_EPOCHS * epoch:
        return max(1, length // _VALIDATIONS_IN_FEW_EPOCHS)
    return min(longest, max(1, length // epoch // _VALIDATIONS) * epoch)


def steps_between_logs(given: int | Literal["auto"], last: int) -> int:
    if isinstance(given, int):
        return given
    return next((interval for interval in _ROUND_INTERVALS if interval * _LOGGED_POINTS <= last), 1)
