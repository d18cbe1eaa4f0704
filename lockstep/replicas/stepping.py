"""Stepping a user's optimizer so that each shard of a grouped parameter is a tensor of its own."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.optim.groups import option_without_a_rule, rule_of
from lockstep.optim.muon import Muon


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Refuse an optimizer that we do not know. It may keep state across tensors, and so mix the shards."""
    name = type(optimizer).__name__
    if option := option_without_a_rule(optimizer):
        raise UserError(f"Replicas cannot follow {name}'s {option}. Leave it at its default.")
    # Muon has already taken a stack of vectors for a matrix, and a stack of matrices for a convolution.
    if isinstance(optimizer, Muon) or rule_of(optimizer, optimizer.param_groups[0]) is None:
        raise UserError(
            f"Replicas do not know {name}, which might mix the shards of a weight. "
            "Use torch's SGD, Adam or AdamW, or lockstep.optim.Lamb."
        )


def step_by_shard(optimizer: torch.optim.Optimizer, sharded: Collection[Tensor]) -> None:
    """The optimizer steps views of the shards. Between steps their state is stacked, under the parameter itself."""
    views = {weight: weight.detach().unbind() for weight in sharded if weight.grad is not None}
    for weight, shards in views.items():
        state = optimizer.state.pop(weight, {})
        for index, shard in enumerate(shards):
            shard.grad = weight.grad[index]  # type: ignore[index]
            optimizer.state[shard] = {key: rows[index] for key, rows in state.items()}
    whole: list[Any] = [group["params"] for group in optimizer.param_groups]
    try:
        for group in optimizer.param_groups:
            group["params"] = [tensor for weight in group["params"] for tensor in views.get(weight, [weight])]
        optimizer.step()
    finally:
        for group, weights in zip(optimizer.param_groups, whole, strict=True):
            group["params"] = weights
        for weight, shards in views.items():
            states = [optimizer.state.pop(shard) for shard in shards]
            if stacked := {key: torch.stack([torch.as_tensor(own[key]) for own in states]) for key in states[0]}:
                optimizer.state[weight] = stacked
