"""The `optimizer` and `schedule` groups."""

from typing import Annotated, Literal

from lockstep.experiments.schema.base import BY_NAME, Fraction, NonNegative, Positive, Section, Target, Whole


class Optimizer(Section):
    lr: NonNegative
    weight_decay: NonNegative
    exclude_bias_and_norm: bool
    backend: Literal["native", "apex"]


class Sgd(Optimizer):
    name: Literal["sgd"]
    momentum: Fraction
    nesterov: bool


class Moments(Optimizer):
    beta1: Fraction
    beta2: Fraction
    eps: Positive


class Adam(Moments):
    name: Literal["adam", "adamw"]


class Lamb(Moments):
    name: Literal["lamb"]
    bias_correction: bool
    max_weight_norm: Positive | None
    pin_ratio: bool


class CustomOptimizer(Target):
    name: Literal["custom"]
    lr: NonNegative


AnyOptimizer = Annotated[Sgd | Adam | Lamb | CustomOptimizer, BY_NAME]


class Schedule(Section):
    name: Literal["constant", "cosine", "linear"]
    warmup_steps: Whole
    warmup: Literal["linear", "log"]
