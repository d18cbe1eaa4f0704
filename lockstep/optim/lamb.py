"""LAMB as an ordinary `torch.optim.Optimizer`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lockstep.core.pieces import full_tensor, is_dtensor
from lockstep.core.torch_private import host_norm
from lockstep.optim.adam import adamw_step, with_gradients
from lockstep.optim.rules import LAMB_STATISTICS, squared_norm, trust_ratio

_MOST_TOGETHER = 2**18  # values. A larger group steps one tensor at a time, which saves memory and stays in the cache.


class Lamb(torch.optim.Optimizer):
    """Layer-wise adaptive moments (You et al., 2020). The defaults are those of Ascend's `apex.optimizers.Lamb`.

    After a step, `state[parameter]` also holds `weight_norm`, `update_norm` and `trust_ratio`.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate: the share of its norm by which a tensor moves in a step.
        betas: The decays of the gradient's mean and of its mean square.
        eps: What is added to the root of the mean square.
        weight_decay: The share of the weight that is added to the update before the update's norm is taken.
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
            weights = with_gradients(self, group)
            adding = group | {"lr": -1.0, "weight_decay": 0.0}  # at which AdamW adds Adam's direction to a tensor
            together = skip is not None or sum(map(Tensor.numel, weights)) <= _MOST_TOGETHER
            together &= len({(type(weight), weight.device, weight.dtype) for weight in weights}) == 1
            for batch in [weights] if together else ([weight] for weight in weights):
                directions = torch._foreach_mul(batch, group["weight_decay"])
                adamw_step(self, batch, directions, adding, group["bias_correction"])
                self._descend(batch, directions, group, skip)
        return loss

    def _descend(
        self, weights: list[Tensor], directions: Sequence[Tensor], group: dict[str, Any], skip: Tensor | None
    ) -> None:
        """Move each weight against its direction, by its trust ratio."""
        cap = group["max_weight_norm"] or math.inf
        rate = group["lr"]
        if skip is None and weights[0].is_cpu and not is_dtensor(weights[0]):
            for weight, direction in zip(weights, directions, strict=True):  # numbers are cheaper there than tensors
                size, step = host_norm([weight]), host_norm([direction])
                ratio = min(size, cap) / step if size > 0 and step > 0 else 1.0
                values = weight.new_tensor([size, step, ratio]).unbind()
                self.state[weight].update(zip(LAMB_STATISTICS, values, strict=True))
                weight.add_(direction, alpha=-rate * (1 if group["pin_ratio"] else ratio))
            return
        if skip is None:
            squares = full_tensor(torch.stack([*map(squared_norm, [*weights, *directions])])).view(2, -1)
        else:
            squares = torch.stack(torch._foreach_norm([*weights, *directions])).square().view(2, -1)
            squares[1] *= 1 - skip  # a skipped step has no update
            rate = rate * (1 - skip)
        statistics = trust_ratio(squares, cap)
        ratios = statistics["trust_ratio"]
        rates = (torch.ones_like(ratios) if group["pin_ratio"] else ratios) * rate
        for index, weight in enumerate(weights):
            weight.addcmul_(directions[index], rates[index], value=-1)
            self.state[weight].update({key: values[index] for key, values in statistics.items()})
