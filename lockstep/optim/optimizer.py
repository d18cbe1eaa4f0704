"""How gradients become updates: the form that a stack shares, and the numbers that each member has for itself."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.optim.rules import LambRule, Rates, Rule, Update
from lockstep.optim.schedule import Schedule


class Knobs(NamedTuple):
    """A member's hyperparameters. They are tensors, so one compiled step serves every value."""

    lr: Tensor
    weight_decay: Tensor
    momentum: Tensor
    gain1: Tensor
    gain2: Tensor
    clip_norm: Tensor
    warmup_steps: Tensor
    total_steps: Tensor

    @classmethod
    def of(
        cls,
        *,
        lr: float,
        total_steps: int,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        beta1: float = 0.9,
        beta2: float = 0.999,
        clip_norm: float | None = None,
        warmup_steps: int = 0,
    ) -> "Knobs":
        values = (lr, weight_decay, momentum, 1 - beta1, 1 - beta2, clip_norm or math.inf, warmup_steps, total_steps)
        return cls(*(torch.tensor(value, dtype=torch.float32) for value in values))


@dataclass(frozen=True)
class Optimizer:
    """The terms of an update. A term that no member uses is switched off, and then costs nothing."""

    rule: Rule
    schedule: Schedule = field(default_factory=Schedule)
    decays: bool = False
    clips: bool = False
    exclude_bias_and_norm: bool = False
    ema: float | None = None

    def rates(self, knobs: Knobs, done: Tensor) -> Rates:
        """The numbers of the update that follows `done` others."""
        lr = self.schedule.rate(knobs.lr, done, knobs.warmup_steps, knobs.total_steps)
        filled1 = filled2 = None
        if "square" in self.rule.moments:
            filled1, filled2 = (-((done + 1) * (-gain).log1p()).expm1() for gain in (knobs.gain1, knobs.gain2))
        decay = knobs.weight_decay if self.decays else None
        return Rates(lr, decay, knobs.momentum, knobs.gain1, knobs.gain2, filled1, filled2)

    def update(self, weight: Tensor, grad: Tensor, moments: tuple[Tensor, ...], rates: Rates) -> Update:
        rule = self.rule
        if self.exclude_bias_and_norm and weight.ndim <= 1:
            rates = rates._replace(weight_decay=None)
            rule = replace(rule, pin_ratio=True) if isinstance(rule, LambRule) else rule
        return rule(weight, grad, moments, rates)
