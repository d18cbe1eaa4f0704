"""The learning rate over time, computed on the device so that a skipped step needs no word from the host."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Schedule:
    decay: Literal["constant", "cosine", "linear"] = "constant"
    warmup: Literal["linear", "log"] | None = None

    def rate(self, peak: Tensor, done: Tensor, warmup_steps: Tensor, total_steps: Tensor) -> Tensor:
        """The rate of the update that follows `done` others. A decay would reach zero one update after the last."""
        rate = peak
        if self.decay != "constant":
            progress = (done - warmup_steps) / (total_steps - warmup_steps).clamp(min=1)
            rate = peak * (1 - progress if self.decay == "linear" else (progress * (math.pi / 2)).cos().square())
        if self.warmup is None:
            return rate
        if self.warmup == "linear":
            ramp = (done + 1) / warmup_steps.clamp(min=1)
        else:  # DeepSpeed's WarmupLR, whose first update has rate 0
            ramp = (done + 1).log() / warmup_steps.clamp(min=2).log()
        return torch.where(done < warmup_steps, peak * ramp, rate)
