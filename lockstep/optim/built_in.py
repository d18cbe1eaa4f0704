"""Building an optimizer from a model, with a rate or a weight decay of their own for some parameters."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.errors import UserError
from lockstep.modules.modes import matching
from lockstep.optim.lamb import Lamb
from lockstep.optim.scheduled import MakeOptimizer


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
