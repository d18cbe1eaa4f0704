"""An engine whose precision changes at some steps, by the `from_step` of its rules."""

from typing import Any

from torch import Tensor

from lockstep.core.batch import Batch
from lockstep.engines.engine import Engine
from lockstep.precision.tape import Clock


class PhasedEngine:
    """Keeps the clock of the engine's networks at the step that it is taking or, between steps, has last taken."""

    def __init__(self, engine: Engine, clock: Clock, updates_per_step: int) -> None:
        self._engine = engine
        self._clock = clock
        self._updates_per_step = updates_per_step  # which a layout's state counts

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        self._clock.enter(step)
        return self._engine.step(batch, step, observe)

    def find_nonfinite(self, member: int, batch: Batch, step: int) -> str | None:
        phase = self._clock.phase
        self._clock.enter(step)
        try:
            return self._engine.find_nonfinite(member, batch, step)
        finally:
            self._clock.phase = phase

    def load(self, state: dict[str, Tensor]) -> None:
        self._engine.load(state)
        self._clock.enter(int(state["steps"].max()) // self._updates_per_step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)
