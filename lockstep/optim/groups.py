"""Reading a torch optimizer's parameter groups as rules and hyperparameters, for the optimizers that have a rule."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.core.torch_private import has_step_hooks
from lockstep.optim.lamb import Lamb
from lockstep.optim.muon import Muon
from lockstep.optim.rules import AdamRule, LambRule, MuonRule, SgdRule, UpdateRule

WITH_RULES = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, Lamb, Muon)
_OPTIONS_WITHOUT_A_RULE = ("amsgrad", "dampening", "maximize", "differentiable")


class ParamGroup(NamedTuple):
    rule: UpdateRule
    names: tuple[str, ...]


def option_without_a_rule(optimizer: torch.optim.Optimizer) -> str | None:
    return next((key for group in optimizer.param_groups for key in _OPTIONS_WITHOUT_A_RULE if group.get(key)), None)


def rule_of(optimizer: torch.optim.Optimizer, group: Mapping[str, Any]) -> UpdateRule | None:
    """The rule that computes what the optimizer would for this group. A subclass may compute anything."""
    kind = type(optimizer)
    decays = bool(group.get("weight_decay"))
    if kind is torch.optim.SGD:
        return SgdRule(decays, bool(group["momentum"]), group["nesterov"])
    if kind in (torch.optim.Adam, torch.optim.AdamW):
        return AdamRule(decays, group["decoupled_weight_decay"])
    if kind is Lamb:
        return LambRule(decays, group["bias_correction"], group["pin_ratio"])
    if kind is Muon and group["use_muon"]:
        return MuonRule(decays, group["nesterov"], group["adjust_lr_fn"], group["bf16"], group["flatten"])
    if kind is Muon:
        return AdamRule(decays, decoupled=True)
    return None


def read_groups(optimizer: torch.optim.Optimizer, names: Mapping[Tensor, str]) -> list[ParamGroup] | None:
    """Read each parameter group as an update rule. None if no rules compute what this optimizer does."""
    if has_step_hooks(optimizer) or option_without_a_rule(optimizer):
        return None
    groups = []
    for group in optimizer.param_groups:
        rule = rule_of(optimizer, group)
        if rule is None or len(set(group["params"])) < len(group["params"]):
            return None
        groups.append(ParamGroup(rule, tuple(names[weight] for weight in group["params"])))
    return groups


def common_groups(members: Sequence[list[ParamGroup] | None]) -> list[ParamGroup] | None:
    """Groups whose rules serve all these members, if there are any. A term is there if some member needs it."""
    common = members[0]
    for own in members[1:]:
        if common is None or own is None or [g.names for g in own] != [g.names for g in common]:
            return None
        pairs = [
            (_widened(a.rule, b.rule), _widened(b.rule, a.rule), a.names) for a, b in zip(common, own, strict=True)
        ]
        if any(ours != theirs for ours, theirs, _ in pairs):
            return None
        common = [ParamGroup(rule, names) for rule, _, names in pairs]
    return common


def _widened(rule: UpdateRule, other: UpdateRule) -> UpdateRule:
    if isinstance(rule, SgdRule) and isinstance(other, SgdRule):
        rule = replace(rule, momentum=rule.momentum or other.momentum)
    return replace(rule, decays=rule.decays or other.decays)
