"""What every engine is told about a step, beside the network and the optimizer."""

from dataclasses import dataclass, field
from typing import NamedTuple

from lockstep.optim.schedule import Schedule
from lockstep.tasks.task import Task


@dataclass(frozen=True)
class StepSettings:
    """What all members share."""

    task: Task
    micro_batch: int  # the most samples in one pass
    schedule: Schedule = field(default_factory=Schedule)
    ema: float | None = None
    reads_health: bool = True  # whether an observed step may make a further pass, for the readings of quantised layers
    health_every: int = 1  # steps
    last_step: int | None = None

    def health_is_due(self, step: int) -> bool:
        return self.reads_health and (step % self.health_every == 0 or step == self.last_step)


class Limits(NamedTuple):
    """One member's gradient clipping and warm-up."""

    clip_norm: float | None = None
    warmup_steps: int = 0
