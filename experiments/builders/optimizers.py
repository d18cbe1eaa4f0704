"""The `optimizer` and `schedule` groups."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.experiments.builders.targets import arguments_for, import_target
from lockstep.experiments.schema import Config
from lockstep.experiments.schema.optimizer import Adam, CustomOptimizer, Sgd
from lockstep.optim.foreign import Create, ForeignRule
from lockstep.optim.optimizer import Hyperparameters, Optimizer
from lockstep.optim.rules import AdamRule, LambRule, Rule, SgdRule
from lockstep.optim.schedule import Schedule
from lockstep.vendors.apex import apex_rule


def build_optimizer(configs: Sequence[Config], weights: dict[str, Tensor]) -> Optimizer:
    """The form that the jobs of a stack share. A term is there if any of them needs it."""
    first, chosen = configs[0], configs[0].optimizer
    warms_up = any(config.schedule.warmup_steps for config in configs)
    schedule = Schedule(first.schedule.name, first.schedule.warmup if warms_up else None)
    clips = any(config.train.clip_norm for config in configs)
    if isinstance(chosen, CustomOptimizer):
        return Optimizer(ForeignRule(custom_optimizer(chosen), weights), schedule, clips=clips, ema=first.train.ema)
    rule: Rule
    if isinstance(chosen, Sgd):
        rule = SgdRule(any(getattr(config.optimizer, "momentum", 0) for config in configs), chosen.nesterov)
    elif isinstance(chosen, Adam):
        rule = AdamRule(chosen.eps, decoupled=chosen.name == "adamw")
    else:
        rule = LambRule(chosen.eps, chosen.bias_correction, chosen.max_weight_norm, chosen.pin_ratio)
    if first.uses_apex and isinstance(rule, AdamRule | LambRule) and not isinstance(chosen, Sgd):
        betas = (chosen.beta1, chosen.beta2)
        theirs = apex_rule(rule, betas, chosen.weight_decay, chosen.exclude_bias_and_norm, weights)
        return Optimizer(theirs, schedule, clips=clips, ema=first.train.ema)
    decays = any(getattr(config.optimizer, "weight_decay", 0) for config in configs)
    return Optimizer(rule, schedule, decays, clips, chosen.exclude_bias_and_norm, first.train.ema)


def custom_optimizer(chosen: CustomOptimizer) -> Create:
    constructor = import_target("optimizer", chosen)
    arguments = arguments_for("optimizer", constructor, chosen, {"lr": chosen.lr}, positional=1)

    def create(weights: list[Tensor]) -> torch.optim.Optimizer:
        try:
            optimizer = constructor(weights, **arguments)
        except ValueError as error:
            raise UserError(f"{chosen.target} refuses its arguments: {error}") from error
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UserError(f"{chosen.target} gave a {type(optimizer).__name__}. It must give a torch.optim.Optimizer.")
        return optimizer

    return create


def build_knobs(config: Config, total_steps: int) -> Hyperparameters:
    numbers = {"lr", "weight_decay", "momentum", "beta1", "beta2"} & set(type(config.optimizer).model_fields)
    iterations = config.layout.iterations  # the schedule counts updates
    return Hyperparameters.of(
        **config.optimizer.model_dump(include=numbers),
        clip_norm=config.train.clip_norm,
        warmup_steps=config.schedule.warmup_steps * iterations,
        total_steps=total_steps * iterations,
    )
