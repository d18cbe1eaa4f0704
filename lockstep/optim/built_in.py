"""The built-in optimizers, from a model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lockstep.optim.lamb import Lamb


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
