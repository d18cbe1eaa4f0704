"""The `optimizer` and `schedule` groups."""

from typing import Annotated, Literal

from pydantic import Field

from lockstep.experiments.schema.base import BY_NAME, Fraction, NonNegative, Pattern, Positive, Section, Target, Whole


class ParameterGroup(Section):
    match: Pattern
    lr_scale: NonNegative | None = None
    weight_decay: NonNegative | None = None


class Grouped(Section):
    groups: list[ParameterGroup] | None


class Optimizer(Grouped):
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


class LambSection(Moments):
    name: Literal["lamb"]
    bias_correction: bool
    max_weight_norm: Positive | None
    pin_ratio: bool


class MuonSection(Grouped):
    name: Literal["muon"]
    lr: NonNegative
    weight_decay: NonNegative
    momentum: Fraction
    nesterov: bool
    adjust_lr_fn: Literal["original", "match_rms_adamw"]
    bf16: bool | None
    flatten: Literal["auto"] | bool
    head: list[Pattern] | None
    adamw_lr: NonNegative
    embedding_lr: NonNegative | None
    adamw_weight_decay: NonNegative
    beta1: Fraction
    beta2: Fraction
    eps: Positive


class CustomOptimizer(Grouped, Target):
    name: Literal["custom"]
    lr: NonNegative


BuiltInOptimizer = Sgd | Adam | LambSection | MuonSection
AnyOptimizer = Annotated[BuiltInOptimizer | CustomOptimizer, BY_NAME]


class ScheduleSection(Target):
    name: Literal["constant", "cosine", "linear", "trapezoid", "custom"]
    every: Literal["auto", "step", "epoch"]
    cooldown: Annotated[float, Field(gt=0, le=1)] | None
    warmup_steps: Whole
    warmup: Literal["linear", "log"]
