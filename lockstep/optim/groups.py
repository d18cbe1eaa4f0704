"""Parameter groups: building an optimizer with them, and reading them as rules where the optimizer has any."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lockstep.core.errors import UserError
from lockstep.core.torch_private import has_step_hooks
from lockstep.modules.modes import matching
from lockstep.optim.lamb import Lamb
from lockstep.optim.muon import Muon
from lockstep.optim.rules import AdamRule, LambRule, MuonRule, SgdRule, UpdateRule

MakeOptimizer = Callable[[nn.Module], torch.optim.Optimizer]
WITH_RULES = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, Lamb, Muon)
_OPTIONS_WITHOUT_A_RULE = ("amsgrad", "dampening", "maximize", "differentiable")


def built_in(
    constructor: Callable[..., torch.optim.Optimizer],
    model: nn.Module,
    exclude_bias_and_norm: bool = False,
    **hyperparameters: Any,
) -> torch.optim.Optimizer:
    """With `exclude_bias_and_norm`, tensors of one dimension form a second group, without decay or trust ratio."""
    weights = list(model.parameters())
    if not exclude_bias_and_norm:
        return constructor(weights, **hyperparameters)
    no_decay = {"weight_decay": 0.0} | ({"pin_ratio": True} if constructor is Lamb else {})
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in weights if weight.ndim > 1]},
        {"params": [weight for weight in weights if weight.ndim <= 1], **no_decay},
    ]
    return constructor([group for group in groups if group["params"]], **hyperparameters)


@dataclass(frozen=True)
class GroupOverride:
    match: str
    lr_scale: float | None = None
    weight_decay: float | None = None


def regrouped(
    make: MakeOptimizer, overrides: Sequence[GroupOverride], model: nn.Module, exclude_bias_and_norm: bool = False
) -> torch.optim.Optimizer:
    """The optimizer that `make` gives, with its groups split. For each setting, the last override that has it wins.

    The split follows from the patterns and not from the numbers, so jobs that differ in those can share a stack.
    """
    named = dict(model.named_parameters(remove_duplicate=False))
    rate_from: dict[Tensor, int] = {}  # the position of the override that decides
    decay_from: dict[Tensor, int] = {}
    for position, override in enumerate(overrides):
        for weight in matching(named, [override.match], "optimizer.groups"):
            if override.lr_scale is not None:
                rate_from[weight] = position
            if override.weight_decay is not None and not (exclude_bias_and_norm and weight.ndim <= 1):
                decay_from[weight] = position

    optimizer = make(model)
    groups = []
    for group in optimizer.param_groups:
        parts: dict[tuple[int | None, int | None], list[int]] = {}
        for index, weight in enumerate(group["params"]):
            parts.setdefault((rate_from.get(weight), decay_from.get(weight)), []).append(index)
        for (rate, decay), indices in parts.items():
            part = _part_of(group, indices)
            if rate is not None:
                part["lr"] = _setting(optimizer, group, "lr") * overrides[rate].lr_scale
            if decay is not None:
                _setting(optimizer, group, "weight_decay")
                part["weight_decay"] = overrides[decay].weight_decay
            groups.append(part)
    if isinstance(optimizer, torch.optim.LBFGS) and len(groups) > 1:
        raise UserError("LBFGS has one rate for all parameters. Drop optimizer.groups, or choose another optimizer.")
    optimizer.param_groups[:] = groups  # in place, since a wrapper shares the list with the optimizer inside it
    return optimizer


def _part_of(group: dict[str, Any], indices: Sequence[int]) -> dict[str, Any]:
    """Some optimizers count in their groups, so the parts share no value."""
    return {
        key: [value[index] for index in indices] if key in ("params", "param_names") else copy.deepcopy(value)
        for key, value in group.items()
    }


def _setting(optimizer: torch.optim.Optimizer, group: dict[str, Any], key: str) -> Any:
    if group.get(key) is None:
        raise UserError(f"{type(optimizer).__name__} has no {key} for optimizer.groups to change. Drop that entry.")
    return group[key]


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
