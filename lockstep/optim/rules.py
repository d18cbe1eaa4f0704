"""Update rules: pure functions of one tensor of one model, which an ensemble vmaps.

A rule's fields fix its form. Its numbers arrive in `Rates`, where they can differ from member to member.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lockstep.core.world import ALONE, World


class Rates(NamedTuple):
    """The numbers of one update, each a float or a scalar tensor. None stands for a term that is left out."""

    lr: Any
    weight_decay: Any
    momentum: Any
    gain1: Any  # 1 - beta1. Held as the complement, because fp32 knows 1 - 0.999 to five digits only.
    gain2: Any  # 1 - beta2
    filled1: Any  # 1 - beta1 ** t, Adam's bias correction
    filled2: Any  # 1 - beta2 ** t


class Update(NamedTuple):
    weight: Tensor
    moments: tuple[Tensor, ...]
    statistics: dict[str, Tensor]


class Rule(Protocol):
    @property
    def moments(self) -> tuple[str, ...]:
        """The names of the tensors, zero at first, that the rule keeps for each weight."""

    def __call__(self, weight: Tensor, grad: Tensor, moments: tuple[Tensor, ...], rates: Rates) -> Update: ...


def _with_decay(direction: Tensor, weight: Tensor, rates: Rates) -> Tensor:
    return direction if rates.weight_decay is None else direction + rates.weight_decay * weight


def _adam_moments(grad: Tensor, moments: tuple[Tensor, ...], rates: Rates) -> tuple[Tensor, Tensor]:
    return moments[0].lerp(grad, rates.gain1), moments[1].lerp(grad * grad, rates.gain2)


@dataclass(frozen=True)
class SgdRule:
    """Stochastic gradient descent, with momentum as in Sutskever et al. (2013).

    g = grad + decay * w;  v = momentum * v + g;  w -= lr * (g + momentum * v if nesterov else v)
    """

    momentum: bool = False
    nesterov: bool = False

    @property
    def moments(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def __call__(self, weight: Tensor, grad: Tensor, moments: tuple[Tensor, ...], rates: Rates) -> Update:
        direction = _with_decay(grad, weight, rates)
        if self.momentum:
            velocity = rates.momentum * moments[0] + direction
            direction = direction + rates.momentum * velocity if self.nesterov else velocity
            moments = (velocity,)
        return Update(weight - rates.lr * direction, moments, {})


@dataclass(frozen=True)
class AdamRule:
    """Adam (Kingma and Ba, 2015) or, with `decoupled`, AdamW (Loshchilov and Hutter, 2019).

    u = (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps);  w -= lr * u

    Adam adds decay * w to the gradient, AdamW to u.
    """

    eps: float = 1e-8
    decoupled: bool = False
    moments = ("mean", "square")

    def __call__(self, weight: Tensor, grad: Tensor, moments: tuple[Tensor, ...], rates: Rates) -> Update:
        mean, square = _adam_moments(grad if self.decoupled else _with_decay(grad, weight, rates), moments, rates)
        direction = mean / rates.filled1 / ((square / rates.filled2).sqrt() + self.eps)
        if self.decoupled:
            direction = _with_decay(direction, weight, rates)
        return Update(weight - rates.lr * direction, (mean, square), {})


@dataclass(frozen=True)
class LambRule:
    """LAMB (You et al., 2020).

    u = m / (sqrt(v) + eps) + decay * w;  ratio = min(|w|, max_weight_norm) / |u|;  w -= lr * ratio * u

    The ratio is 1 where either norm is 0, so that a tensor that starts at zero can move. With `pin_ratio` it is
    reported but not applied.
    """

    eps: float = 1e-6
    bias_correction: bool = False
    max_weight_norm: float | None = 10.0
    pin_ratio: bool = False
    shard_group: World = ALONE  # the ranks that each have a piece of the tensor
    moments = ("mean", "square")

    def __call__(self, weight: Tensor, grad: Tensor, moments: tuple[Tensor, ...], rates: Rates) -> Update:
        mean, square = moments = _adam_moments(grad, moments, rates)
        if self.bias_correction:
            mean, square = mean / rates.filled1, square / rates.filled2
        direction = _with_decay(mean / (square.sqrt() + self.eps), weight, rates)
        weight_norm, update_norm = self.shard_group.sum(
            torch.stack([squared_norm(weight), squared_norm(direction)])
        ).sqrt()
        capped = weight_norm if self.max_weight_norm is None else weight_norm.clamp(max=self.max_weight_norm)
        ratio = torch.where((capped > 0) & (update_norm > 0), capped / update_norm, 1.0)
        lr = rates.lr if self.pin_ratio else rates.lr * ratio
        statistics = {"weight_norm": weight_norm, "update_norm": update_norm, "trust_ratio": ratio}
        return Update(weight - lr * direction, moments, statistics)


def squared_norm(tensor: Tensor) -> Tensor:
    """On a CPU, `sum` adds pairwise and keeps digits that `vector_norm` loses in a large tensor."""
    return (tensor * tensor).sum()
