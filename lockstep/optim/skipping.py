"""Steps that the device itself skips, so that the host need not wait to learn whether the gradients are finite.

As for torch's fused optimizers, the caller sets the optimizer's `found_inf` to a tensor that is 1 to skip, and else 0.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

ParamState = dict[str, Any]


def adam_states(optimizer: torch.optim.Optimizer, weights: Sequence[Tensor]) -> list[ParamState]:
    """Each weight's moments, and its count of steps as a tensor on the device."""
    states = [optimizer.state[weight] for weight in weights]
    for weight, state in zip(weights, states, strict=True):
        if not state:
            first = torch.zeros((), device=weight.device)
            state.update(step=first, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        state["step"] = torch.as_tensor(state["step"]).to(weight.device, torch.float32)
    return states


def adamw_unless(
    skip: Tensor, weights: Sequence[Tensor], grads: Sequence[Any], states: Sequence[ParamState], group: dict[str, Any]
) -> None:
    """AdamW's step in one kernel."""
    means, squares, steps = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
    beta1, beta2 = group["betas"]
    numbers = {key: group[key] for key in ("lr", "weight_decay", "eps")} | {"beta1": beta1, "beta2": beta2}
    options: dict[str, Any] = {"fused": True, "found_inf": skip, "amsgrad": False, "maximize": False}
    adamw(list(weights), list(grads), means, squares, [], steps, **numbers, **options)
