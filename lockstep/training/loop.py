"""The only training loop."""

from collections.abc import Callable
from dataclasses import dataclass

from lockstep.core.batch import Batch
from lockstep.core.world import ALONE, World
from lockstep.engines.engine import Engine
from lockstep.optim.schedule import Schedulers
from lockstep.training.recorder import Recorder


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
