"""Stepping a torch optimizer's parameters with our rules, each shard of a parameter as a tensor of its own."""

from typing import Any

import torch
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.optim.lamb import Lamb
from lockstep.optim.rules import AdamRule, LambRule, Rates, Rule, SgdRule, Update

_STATE_KEYS = {"velocity": "momentum_buffer", "mean": "exp_avg", "square": "exp_avg_sq"}


def rule_of(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> Rule:
    """The rule that computes what the optimizer would for this parameter group."""
    kind = type(optimizer)
    if options := [option for option in ("amsgrad", "dampening", "maximize") if group.get(option)]:
        raise UserError(f"Replicas cannot follow {kind.__name__}'s {options[0]}. Leave it at its default.")
    if kind is torch.optim.SGD:
        return SgdRule(bool(group["momentum"]), group["nesterov"])
    if kind in (torch.optim.Adam, torch.optim.AdamW):
        return AdamRule(group["eps"], group["decoupled_weight_decay"])
    if kind is Lamb:
        return LambRule(group["eps"], group["bias_correction"], group["max_weight_norm"], group["pin_ratio"])
    raise UserError(
        f"Replicas do not know {kind.__name__}, which might mix the shards of a weight. "
        "Use torch's SGD, Adam or AdamW, or lockstep.optim.Lamb."
    )


@torch.no_grad()
def step_by_shard(optimizer: torch.optim.Optimizer, sharded: set[Tensor]) -> None:
    """The state lies in `optimizer.state`, under torch's keys. That of a `sharded` parameter has its first axis."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.grad is not None:
                _step(rule_of(optimizer, group), group, weight, weight.grad, optimizer.state[weight], weight in sharded)
    optimizer._opt_called = True  # type: ignore[attr-defined]  # or a scheduler warns that it was stepped first


def _step(
    rule: Rule, group: dict[str, Any], weight: Tensor, grad: Tensor, state: dict[str, Any], sharded: bool
) -> None:
    keys, (beta1, beta2) = [_STATE_KEYS[moment] for moment in rule.moments], group.get("betas", (0, 0))
    t = 0
    if "betas" in group:
        t = int(torch.as_tensor(state.get("step", 0)).max()) + 1
        state["step"] = torch.full(weight.shape[:1] if sharded else (), float(t))
    numbers = (group["lr"], group["weight_decay"], group.get("momentum"))
    rates = Rates(*numbers, 1 - beta1, 1 - beta2, 1 - beta1**t, 1 - beta2**t)

    def apply(weight: Tensor, grad: Tensor, moments: tuple[Tensor, ...]) -> Update:
        return rule(weight, grad, moments, rates)

    moments = tuple(state[key] if state.get(key) is not None else torch.zeros_like(weight) for key in keys)
    new = (torch.vmap(apply) if sharded else apply)(weight, grad, moments)
    weight.copy_(new.weight)
    state.update(new.statistics, **dict(zip(keys, new.moments, strict=True)))
