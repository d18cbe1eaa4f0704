"""The `optimizer` and `schedule` groups."""

from collections.abc import Sequence

from experiments import schema
from lockstep.optim.optimizer import Knobs, Optimizer
from lockstep.optim.rules import AdamRule, LambRule, Rule, SgdRule
from lockstep.optim.schedule import Schedule


def build_optimizer(configs: Sequence[schema.Config]) -> Optimizer:
    """The form that the jobs of a stack share. A term is there if any of them needs it."""
    first, chosen = configs[0], configs[0].optimizer
    rule: Rule
    if isinstance(chosen, schema.Sgd):
        rule = SgdRule(any(getattr(config.optimizer, "momentum", 0) for config in configs), chosen.nesterov)
    elif isinstance(chosen, schema.Adam):
        rule = AdamRule(chosen.eps, decoupled=chosen.name == "adamw")
    else:
        rule = LambRule(chosen.eps, chosen.bias_correction, chosen.max_weight_norm, chosen.pin_ratio)
    warms_up = any(config.schedule.warmup_steps for config in configs)
    return Optimizer(
        rule,
        Schedule(first.schedule.name, first.schedule.warmup if warms_up else None),
        decays=any(config.optimizer.weight_decay for config in configs),
        clips=any(config.train.clip_norm for config in configs),
        exclude_bias_and_norm=chosen.exclude_bias_and_norm,
        ema=first.train.ema,
    )


def build_knobs(config: schema.Config, total_steps: int) -> Knobs:
    rates = config.optimizer.model_dump(include={"lr", "weight_decay", "momentum", "beta1", "beta2"})
    return Knobs.of(
        **rates, clip_norm=config.train.clip_norm, warmup_steps=config.schedule.warmup_steps, total_steps=total_steps
    )
