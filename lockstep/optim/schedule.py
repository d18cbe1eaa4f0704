"""The learning rate over time, computed on the device so that a skipped step needs no word from the host."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

_USUAL_COOLDOWN = 0.2


@dataclass(frozen=True)
class Schedule:
    decay: Literal["constant", "cosine", "linear", "trapezoid"] = "constant"
    warmup: Literal["linear", "log"] | None = None
    updates: int = 1  # that the decay spans, the warm-up included
    cooldown: float | None = None  # the last share of them, over which a trapezoid falls

    @property
    def is_constant(self) -> bool:
        return self.decay == "constant" and self.warmup is None

    def factor(self, done: Tensor, warmup_steps: Tensor) -> Tensor:
        """What multiplies each group's rate in the update that follows `done` others.

        A decay would reach zero one update after the last.
        """
        factor = torch.ones_like(warmup_steps)
        if self.decay == "trapezoid":
            falling = (self.updates - warmup_steps).clamp(max=(self.cooldown or _USUAL_COOLDOWN) * self.updates)
            factor = ((self.updates - done) / falling.clamp(min=1)).clamp(max=1)
        elif self.decay != "constant":
            progress = (done - warmup_steps) / (self.updates - warmup_steps).clamp(min=1)
            factor = 1 - progress if self.decay == "linear" else (progress * (math.pi / 2)).cos().square()
        if self.warmup is None:
            return factor
        if self.warmup == "linear":
            ramp = (done + 1) / warmup_steps.clamp(min=1)
        else:  # DeepSpeed's WarmupLR, whose first update has rate 0
            ramp = (done + 1).log() / warmup_steps.clamp(min=2).log()
        return torch.where(done < warmup_steps, ramp, factor)

    def at(self, done: Tensor | int, warmup_steps: Tensor | int) -> Any:
        """`factor` wherever the count lies: a float for one on the host."""
        if self.is_constant:
            return 1.0
        if not isinstance(done, Tensor):
            return self.factor(*torch.tensor([done, warmup_steps], dtype=torch.float64)).item()
        if isinstance(warmup_steps, Tensor):
            return self.factor(done, warmup_steps)
        done = done.double()
        return self.factor(done, torch.full_like(done, warmup_steps)).float()


@dataclass(frozen=True)
class Schedulers:
    """A user's torch schedulers, by member, and the number of steps after which they are stepped."""

    by_member: Mapping[int, Any]
    every: int

    @property
    def need_scores(self) -> bool:
        return any(map(needs_score, self.by_member.values()))

    def after(self, step: int, scores: Callable[[int], Sequence[float]]) -> None:
        """`scores` gives every member's on the validation split, after a step."""
        if self.by_member and step % self.every == 0:
            found = scores(step) if self.need_scores else None
            for member, scheduler in self.by_member.items():
                scheduler.step(*[found[member]] if found else [])


def needs_score(scheduler: Any) -> bool:
    """Whether its `step` requires an argument, as that of ReduceLROnPlateau does."""
    first = next(iter(inspect.signature(scheduler.step).parameters.values()), None)
    return first is not None and first.default is first.empty and first.kind is first.POSITIONAL_OR_KEYWORD
