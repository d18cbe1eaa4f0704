"""LAMB as an ordinary `torch.optim.Optimizer`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lockstep.core.pieces import full_tensor, is_dtensor
from lockstep.core.torch_private import add_adam_direction, host_norm
from lockstep.optim.rules import LAMB_STATISTICS, squared_norm, trust_ratio
from lockstep.optim.skipping import ParamState, adam_states, adamw_unless


class Lamb(torch.optim.Optimizer):
    """Layer-wise adaptive moments (You et al., 2020). The defaults are those of Ascend's `apex.optimizers.Lamb`.

    After a step, `state[parameter]` also holds `weight_norm`, `update_norm` and `trust_ratio`.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate: the share of its norm by which a tensor moves in a step.
        betas: The decays of the gradient's mean and of its mean square.
        eps: Is added to the root of the mean square.
        weight_decay: Times the weight, is added to the update before the update's norm is taken.
        bias_correction: Correct both moments as Adam does.
        max_weight_norm: The cap on the weight's norm in the trust ratio, or None for no cap.
        pin_ratio: Step as if the trust ratio were 1. To exclude biases and norms from LAMB's adaptation, give them
            a parameter group with `pin_ratio=True` and `weight_decay=0`.

    Example:
        >>> model = nn.Linear(4, 2)
        >>> optimizer = Lamb(model.parameters(), lr=0.005, weight_decay=0.01)
        >>> model(torch.randn(8, 4)).square().mean().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        bias_correction: bool = False,
        max_weight_norm: float | None = 10.0,
        pin_ratio: bool = False,
    ) -> None:
        numbers = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        for name, value in numbers.items():
            if not value >= 0:
                raise ValueError(f"{name} must be at least 0, not {value}")
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must lie in [0, 1), not {betas}")
        if max_weight_norm is not None and not max_weight_norm > 0:
            raise ValueError(f"max_weight_norm must be above 0, or None, not {max_weight_norm}")
        form = {"bias_correction": bias_correction, "max_weight_norm": max_weight_norm, "pin_ratio": pin_ratio}
        super().__init__(params, {**numbers, "betas": betas, **form})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        skip = getattr(self, "found_inf", None)
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if skip is None:
                for weight in weights:
                    _step(weight, weight.grad, self.state[weight], group)
            elif weights:
                _step_unless(skip, weights, adam_states(self, weights), group)
        return loss


def _step_unless(skip: Tensor, weights: list[Tensor], states: list[ParamState], group: dict[str, Any]) -> None:
    """All tensors together. At a rate of -1, AdamW's kernel adds Adam's direction to what it is given."""
    moments = states
    if not group["bias_correction"]:
        torch._foreach_add_([state["step"] for state in states], [1 - skip] * len(states))
        late = skip.new_full((), 1e30)  # a count of steps at which nothing is corrected
        moments = [state | {"step": late} for state in states]
    directions = torch._foreach_mul(weights, group["weight_decay"])
    grads = [weight.grad for weight in weights]
    adamw_unless(skip, directions, grads, moments, group | {"lr": -1.0, "weight_decay": 0.0})
    squares = torch.stack(torch._foreach_norm([*weights, *directions])).square().view(2, -1)
    squares[1] *= 1 - skip  # a skipped step has no update
    statistics = trust_ratio(squares, group["max_weight_norm"] or math.inf)
    ratios = statistics["trust_ratio"]
    rates = (torch.ones_like(ratios) if group["pin_ratio"] else ratios) * (group["lr"] * (1 - skip))
    for index, (weight, state) in enumerate(zip(weights, states, strict=True)):
        weight.addcmul_(directions[index], rates[index], value=-1)
        state.update({key: values[index] for key, values in statistics.items()})


def _step(weight: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    """`LambRule` in place, in few passes over the tensor."""
    if grad.is_sparse:
        raise RuntimeError("Lamb needs dense gradients; build the embedding with sparse=False")
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
    state["step"] = state["step"] + 1
    beta1, beta2 = group["betas"]
    correction1 = 1.0
    root_correction2 = 1.0
    if group["bias_correction"]:
        steps = int(state["step"])
        correction1 = 1 - beta1**steps
        root_correction2 = math.sqrt(1 - beta2**steps)
    direction = weight * group["weight_decay"]
    moments = state["exp_avg"], state["exp_avg_sq"]
    eps = group["eps"] * root_correction2
    add_adam_direction(direction, grad, *moments, (beta1, beta2), eps, root_correction2 / correction1)
    cap = group["max_weight_norm"] or math.inf
    if weight.is_cpu and not is_dtensor(weight):  # there, reading a number is free and every operation costs
        weight_norm = host_norm([weight])
        update_norm = host_norm([direction])
        ratio = min(weight_norm, cap) / update_norm if weight_norm > 0 and update_norm > 0 else 1.0
        state.update(zip(LAMB_STATISTICS, weight.new_tensor([weight_norm, update_norm, ratio]).unbind(), strict=True))
        weight.add_(direction, alpha=-group["lr"] * (1 if group["pin_ratio"] else ratio))
    else:
        state.update(trust_ratio(full_tensor(torch.stack([squared_norm(weight), squared_norm(direction)])), cap))
        weight.add_(direction if group["pin_ratio"] else direction.mul_(state["trust_ratio"]), alpha=-group["lr"])
