"""Update rules: pure functions of one tensor of one model, which a stack vmaps.

A rule's fields fix its form. Its hyperparameters arrive as tensors, and so can differ from member to member. Its
moments have the names that `torch.optim` gives them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.optim.orthogonal import muon_direction

Tensors = Mapping[str, Tensor]


class Update(NamedTuple):
    weight: Tensor
    moments: dict[str, Tensor]
    statistics: dict[str, Tensor]


@dataclass(frozen=True)
class SgdRule:
    """Stochastic gradient descent, with momentum as in Sutskever et al. (2013).

    g = grad + decay * w;  v = momentum * v + g;  w -= lr * (g + momentum * v if nesterov else v)
    """

    decays: bool = False
    momentum: bool = False
    nesterov: bool = False
    counts_steps = False

    @property
    def moments(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.momentum else ()

    def hyperparameters(self, group: Mapping[str, Any]) -> dict[str, float]:
        return {key: float(group[key]) for key in ("lr", "weight_decay", "momentum")}

    def __call__(self, weight: Tensor, grad: Tensor, moments: Tensors, h: Tensors) -> Update:
        direction = grad + h["weight_decay"] * weight if self.decays else grad
        if not self.momentum:
            return Update(weight - h["lr"] * direction, {}, {})
        velocity = h["momentum"] * moments["momentum_buffer"] + direction
        direction = direction + h["momentum"] * velocity if self.nesterov else velocity
        return Update(weight - h["lr"] * direction, {"momentum_buffer": velocity}, {})


@dataclass(frozen=True)
class _WithAdamMoments:
    decays: bool = False
    moments = ("exp_avg", "exp_avg_sq")
    counts_steps = True  # and so gets `bias_correction1` and `bias_correction2` among its hyperparameters

    def hyperparameters(self, group: Mapping[str, Any]) -> dict[str, float]:
        """The betas are held as their complements, because fp32 knows 1 - 0.999 to five digits only."""
        beta1, beta2 = map(float, group["betas"])
        numbers = {key: float(group[key]) for key in ("lr", "weight_decay", "eps")}
        return numbers | {"one_minus_beta1": 1 - beta1, "one_minus_beta2": 1 - beta2}

    def _moved(self, grad: Tensor, moments: Tensors, h: Tensors) -> dict[str, Tensor]:
        return {
            "exp_avg": moments["exp_avg"].lerp(grad, h["one_minus_beta1"].to(grad.dtype)),
            "exp_avg_sq": moments["exp_avg_sq"].lerp(grad * grad, h["one_minus_beta2"].to(grad.dtype)),
        }

    def _direction(self, moments: Tensors, h: Tensors, corrected: bool) -> Tensor:
        mean, square = moments["exp_avg"], moments["exp_avg_sq"]
        if corrected:
            mean, square = mean / h["bias_correction1"], square / h["bias_correction2"]
        return mean / (square.sqrt() + h["eps"])


@dataclass(frozen=True)
class AdamRule(_WithAdamMoments):
    """Adam (Kingma and Ba, 2015) or, with `decoupled`, AdamW (Loshchilov and Hutter, 2019).

    u = (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps);  w -= lr * u

    Adam adds decay * w to the gradient, AdamW to u.
    """

    decoupled: bool = False

    def __call__(self, weight: Tensor, grad: Tensor, moments: Tensors, h: Tensors) -> Update:
        if self.decays and not self.decoupled:
            grad = grad + h["weight_decay"] * weight
        moved = self._moved(grad, moments, h)
        direction = self._direction(moved, h, corrected=True)
        if self.decays and self.decoupled:
            direction = direction + h["weight_decay"] * weight
        return Update(weight - h["lr"] * direction, moved, {})


@dataclass(frozen=True)
class LambRule(_WithAdamMoments):
    """LAMB (You et al., 2020).

    u = m / (sqrt(v) + eps) + decay * w;  ratio = min(|w|, max_weight_norm) / |u|;  w -= lr * ratio * u

    With `pin_ratio` the ratio is reported but not applied. A piece of a tensor is given the whole one's `squares`.
    """

    bias_correction: bool = False
    pin_ratio: bool = False

    def hyperparameters(self, group: Mapping[str, Any]) -> dict[str, float]:
        return super().hyperparameters(group) | {"max_weight_norm": float(group["max_weight_norm"] or torch.inf)}

    def _full_direction(self, weight: Tensor, moved: Tensors, h: Tensors) -> Tensor:
        direction = self._direction(moved, h, self.bias_correction)
        return direction + h["weight_decay"] * weight if self.decays else direction

    def squares(self, weight: Tensor, grad: Tensor, moments: Tensors, h: Tensors) -> Tensor:
        """The squared norms of w and u, which add up over the pieces of a tensor."""
        direction = self._full_direction(weight, self._moved(grad, moments, h), h)
        return torch.stack([squared_norm(weight), squared_norm(direction)])

    def __call__(self, weight: Tensor, grad: Tensor, moments: Tensors, h: Tensors) -> Update:
        moved = self._moved(grad, moments, h)
        direction = self._full_direction(weight, moved, h)
        squares = h["squares"] if "squares" in h else torch.stack([squared_norm(weight), squared_norm(direction)])
        statistics = trust_ratio(squares, h["max_weight_norm"])
        lr = h["lr"] if self.pin_ratio else h["lr"] * statistics["trust_ratio"]
        return Update(weight - lr * direction, moved, statistics)


@dataclass(frozen=True)
class MuonRule:
    """Muon (Jordan et al., 2024).

    v = momentum * v + (1 - momentum) * g;  u = momentum * v + (1 - momentum) * g if nesterov else v
    w -= lr * (orthogonalised u + decay * w)
    """

    decays: bool
    nesterov: bool
    adjust_lr_fn: str
    bf16: bool | None
    flatten: bool
    moments = ("momentum_buffer",)
    counts_steps = False

    def hyperparameters(self, group: Mapping[str, Any]) -> dict[str, float]:
        numbers = {key: float(group[key]) for key in ("lr", "weight_decay", "momentum")}
        return numbers | {"one_minus_momentum": 1 - numbers["momentum"]}

    def direction(self, update: Tensor) -> Tensor:
        return muon_direction(update, self.adjust_lr_fn, self.bf16, self.flatten)

    def __call__(
        self,
        weight: Tensor,
        grad: Tensor,
        moments: Tensors,
        h: Tensors,
        direction_of: Callable[[Tensor], Tensor] | None = None,
    ) -> Update:
        """A piece of a matrix needs a `direction_of` that gathers the rest."""
        mean = moments["momentum_buffer"].lerp(grad, h["one_minus_momentum"].to(grad.dtype))
        update = grad.lerp(mean, h["momentum"].to(grad.dtype)) if self.nesterov else mean
        direction = (direction_of or self.direction)(update)
        if self.decays:
            direction = direction + h["weight_decay"] * weight
        return Update(weight - h["lr"] * direction, {"momentum_buffer": mean}, {})


UpdateRule = SgdRule | AdamRule | LambRule | MuonRule
LAMB_STATISTICS = ("weight_norm", "update_norm", "trust_ratio")


def trust_ratio(squares: Tensor, max_weight_norm: Any) -> dict[str, Tensor]:
    """LAMB's statistics, from the squared norms of a weight and of its direction.

    The ratio is 1 where either norm is 0, so that a tensor that starts at zero can move.
    """
    weight_norm, update_norm = squares.sqrt()
    capped = weight_norm.clamp(max=max_weight_norm)
    ratio = torch.where((capped > 0) & (update_norm > 0), capped / update_norm, 1.0)
    return dict(zip(LAMB_STATISTICS, (weight_norm, update_norm, ratio), strict=True))


def squared_norm(tensor: Tensor) -> Tensor:
    """On a CPU, `sum` adds pairwise and keeps digits that `vector_norm` loses in a large tensor."""
    return (tensor * tensor).sum()
