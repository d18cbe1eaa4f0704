"""Loss scaling, which keeps small gradients above fp16's floor."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_SMALLEST, _LARGEST = 1.0, 2.0**24


class LossScale(NamedTuple):
    value: Tensor
    clean_steps: Tensor  # since the last overflow or growth
    overflows: Tensor  # since the last growth


@dataclass(frozen=True)
class LossScaling:
    """A static scale never skips a step. A dynamic one skips every step that overflows.

    It halves from the `hysteresis`-th overflow since it last grew, and doubles after `growth_interval` clean steps.
    """

    initial: float = 1.0
    dynamic: bool = False
    growth_interval: int = 2000
    hysteresis: int = 1

    @property
    def enabled(self) -> bool:
        return self.dynamic or self.initial != 1

    def start(self, device: torch.device) -> LossScale:
        value = torch.tensor(self.initial, dtype=torch.float32, device=device)
        return LossScale(value, *(torch.zeros((), dtype=torch.int64, device=device) for _ in range(2)))

    def survives(self, scale: LossScale, finite: Tensor) -> Tensor:
        """Whether training can go on: the gradients are finite, or a smaller scale may yet make them so."""
        return finite | (scale.value > _SMALLEST) if self.dynamic else finite

    def after(self, scale: LossScale, finite: Tensor) -> LossScale:
        clean_steps = (scale.clean_steps + 1) * finite
        overflows = scale.overflows + ~finite
        grow = clean_steps >= self.growth_interval
        shrink = ~finite & (overflows >= self.hysteresis)
        value = torch.where(grow, scale.value * 2, torch.where(shrink, scale.value / 2, scale.value))
        return LossScale(value.clamp(_SMALLEST, max(_LARGEST, self.initial)), clean_steps * ~grow, overflows * ~grow)
