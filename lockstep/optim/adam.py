"""AdamW's step, on which LAMB and Muon build.

Both let the device skip a step, so that the host need not wait to learn whether the gradients are finite. As for
torch's fused optimizers, the caller sets the optimizer's `found_inf` to a tensor that is 1 to skip, and else 0.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from lockstep.core.torch_private import add_adam_direction


def with_gradients(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> list[Any]:
    weights = [weight for weight in group["params"] if weight.grad is not None]
    if any(weight.grad.is_sparse for weight in weights):
        raise RuntimeError(f"{type(optimizer).__name__} needs dense gradients; build the embedding with sparse=False")
    return weights


def adamw_step(
    optimizer: torch.optim.Optimizer,
    weights: Sequence[Any],
    targets: Sequence[Tensor],
    group: dict[str, Any],
    corrected: bool = True,
) -> None:
    """Move the moments of the weights, and change the `targets` as AdamW would change those weights."""
    skip = getattr(optimizer, "found_inf", None)
    beta1, beta2 = group["betas"]
    states = [optimizer.state[weight] for weight in weights]
    for weight, target, state in zip(weights, targets, states, strict=True):
        if not state:
            first = 0 if skip is None else skip.new_zeros(())
            state.update(step=first, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        if skip is not None:
            state["step"] = torch.as_tensor(state["step"]).to(weight.device, torch.float32)
            continue
        state["step"] = steps = int(state["step"]) + 1
        correction1, root_correction2 = (1 - beta1**steps, math.sqrt(1 - beta2**steps)) if corrected else (1.0, 1.0)
        if group["weight_decay"]:
            target.mul_(1 - group["lr"] * group["weight_decay"])
        factor = -float(group["lr"]) * root_correction2 / correction1
        moments = state["exp_avg"], state["exp_avg_sq"]
        add_adam_direction(target, weight.grad, *moments, (beta1, beta2), group["eps"] * root_correction2, factor)
    if skip is None:
        return
    means, squares, counts = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
    if not corrected:
        torch._foreach_add_(counts, [1 - skip] * len(counts))
        counts = [skip.new_full((), 1e30)] * len(counts)  # so late a step that nothing is corrected
    numbers = {key: group[key] for key in ("lr", "weight_decay", "eps")} | {"beta1": beta1, "beta2": beta2}
    options: dict[str, Any] = {"fused": True, "found_inf": skip, "amsgrad": False, "maximize": False}
    adamw(list(targets), [weight.grad for weight in weights], means, squares, [], counts, **numbers, **options)
