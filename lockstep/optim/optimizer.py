"""How gradients become updates: the form that a stack shares, and the numbers that each member has for itself."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.core.world import ALONE, World
from lockstep.optim.foreign import ForeignRule
from lockstep.optim.rules import LambRule, Rates, Rule, Update
from lockstep.optim.schedule import Schedule


class Hyperparameters(NamedTuple):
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
    ) -> "Hyperparameters":
        values = (lr, weight_decay, momentum, 1 - beta1, 1 - beta2, clip_norm or math.inf, warmup_steps, total_steps)
        return cls(*(torch.tensor(value, dtype=torch.float32) for value in values))


@dataclass(frozen=True)
class Optimizer:
    """The terms of an update. A term that no member uses is switched off, and then costs nothing."""

    rule: Rule | ForeignRule
    schedule: Schedule = field(default_factory=Schedule)
    decays: bool = False
    clips: bool = False
    exclude_bias_and_norm: bool = False
    ema: float | None = None
    shard_group: World = ALONE  # the ranks that each update a piece of every tensor

    @property
    def foreign(self) -> bool:
        """Whether another library steps the weights, which can be neither vmapped nor compiled."""
        return isinstance(self.rule, ForeignRule)

    def rates(self, hyperparameters: Hyperparameters, done: Tensor) -> Rates:
        """The numbers of the update that follows `done` others."""
        lr = self.schedule.rate(hyperparameters.lr, done, hyperparameters.warmup_steps, hyperparameters.total_steps)
        filled1 = filled2 = None
        if not isinstance(self.rule, ForeignRule) and "square" in self.rule.moments:
            filled1, filled2 = (
                -((done + 1) * (-gain).log1p()).expm1() for gain in (hyperparameters.gain1, hyperparameters.gain2)
            )
        decay = hyperparameters.weight_decay if self.decays else None
        return Rates(
            lr, decay, hyperparameters.momentum, hyperparameters.gain1, hyperparameters.gain2, filled1, filled2
        )

    def update(self, weight: Tensor, grad: Tensor, moments: tuple[Tensor, ...], rates: Rates, vector: bool) -> Update:
        """`vector` is whether the whole tensor has at most one dimension, as biases and norms do."""
        rule, spared = self.rule, self.exclude_bias_and_norm and vector
        assert not isinstance(rule, ForeignRule)
        if isinstance(rule, LambRule) and (spared or self.shard_group.size > 1):
            rule = replace(rule, pin_ratio=rule.pin_ratio or spared, shard_group=self.shard_group)
        return rule(weight, grad, moments, rates._replace(weight_decay=None) if spared else rates)
