"""The rules of `rules.py` for all of one model's tensors at once, in place, in as few passes over them as may be."""

import math

import torch
from torch import Tensor

from lockstep.optim.optimizer import Optimizer
from lockstep.optim.rules import AdamRule, LambRule, Rates, SgdRule

Tensors = list[Tensor]

_LATE = torch.tensor(1e30)  # a step count at which the kernel corrects no bias: the rates carry that


def norm(tensor: Tensor) -> float:
    flat = tensor if tensor.ndim == 1 else tensor.ravel()
    return math.sqrt(flat.dot(flat).item())


def apply_in_place(
    optimizer: Optimizer, weights: Tensors, grads: Tensors, moments: list[Tensors], rates: Rates
) -> list[dict[str, float]]:
    """The rates are floats. Gives LAMB's statistics for each tensor."""
    rule = optimizer.rule
    if isinstance(rule, SgdRule) and not rates.weight_decay:
        _sgd(rule, rates, weights, grads, *moments)
        return []
    spared = [optimizer.exclude_bias_and_norm and weight.ndim <= 1 for weight in weights]
    decays = [0.0 if spare else rates.weight_decay or 0.0 for spare in spared]
    if isinstance(rule, LambRule):
        tensors = zip(weights, grads, *moments, decays, spared, strict=True)
        return [_lamb(rule, rates, *own) for own in tensors]
    if any(decays) and isinstance(rule, AdamRule) and rule.decoupled:
        torch._foreach_add_(weights, torch._foreach_mul(weights, decays), alpha=-rates.lr)
    elif any(decays):
        grads = list(torch._foreach_add(grads, torch._foreach_mul(weights, decays)))
    if isinstance(rule, SgdRule):
        _sgd(rule, rates, weights, grads, *moments)
    elif isinstance(rule, AdamRule):
        root = math.sqrt(rates.filled2)
        _adam(rates, rule.eps * root, rates.lr * root / rates.filled1, weights, grads, *moments)
    return []


def _sgd(rule: SgdRule, rates: Rates, weights: Tensors, grads: Tensors, velocities: Tensors | None = None) -> None:
    if velocities:
        torch._foreach_mul_(velocities, rates.momentum)
        torch._foreach_add_(velocities, grads)
        grads = list(torch._foreach_add(grads, velocities, alpha=rates.momentum)) if rule.nesterov else velocities
    torch._foreach_add_(weights, grads, alpha=-rates.lr)


def _adam(
    rates: Rates, eps: float, lr: float, weights: Tensors, grads: Tensors, means: Tensors, squares: Tensors
) -> None:
    """weights -= lr * m / (sqrt(v) + eps), in the one pass of torch's fused kernel, which needs all laid out alike."""
    grads = [
        g if g.stride() == w.stride() else torch.empty_like(w).copy_(g) for w, g in zip(weights, grads, strict=True)
    ]
    numbers = {"lr": lr, "beta1": 1 - rates.gain1, "beta2": 1 - rates.gain2, "weight_decay": 0.0, "eps": eps}
    steps = [_LATE] * len(weights)
    torch._fused_adam_(weights, grads, means, squares, [], steps, **numbers, amsgrad=False, maximize=False)


def _lamb(
    rule: LambRule, rates: Rates, weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, decay: float, spared: bool
) -> dict[str, float]:
    """One tensor from start to end, while it is in the cache."""
    root, filled = (math.sqrt(rates.filled2), rates.filled1) if rule.bias_correction else (1.0, 1.0)
    direction = weight * decay
    _adam(rates, rule.eps * root, -root / filled, [direction], [grad], [mean], [square])
    weight_norm, update_norm = norm(weight), norm(direction)
    capped = min(weight_norm, rule.max_weight_norm or math.inf)
    ratio = capped / update_norm if capped > 0 and update_norm > 0 else 1.0
    weight.add_(direction, alpha=-rates.lr * (1 if rule.pin_ratio or spared else ratio))
    return {"weight_norm": weight_norm, "update_norm": update_norm, "trust_ratio": ratio}
