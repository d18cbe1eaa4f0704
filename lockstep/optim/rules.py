"""Update rules: pure functions of one tensor of one model, which a stack vmaps.

A rule's fields fix its form. Its hyperparameters arrive as tensors, and so can differ from member to member. Its
moments have the names that `torch.optim` gives them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Tensors = Mapping[str, Tensor]
# What multiplies the learning rate of a matrix with these rows and columns, by torch's name for the choice.
RATE_ADJUSTMENTS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}
_ITERATIONS = 5
_A, _B, _C = 3.4445, -4.7750, 2.0315
_SMALLEST_NORM = 1e-7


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


def muon_direction(update: Tensor, adjust_lr_fn: str, bf16: bool | None, flatten: bool = True) -> Tensor:
    """The `update` with all its singular values brought close to 1, times the adjustment of the rate.

    It is flattened after its first axis into one matrix or, without `flatten`, that axis runs over matrices.
    """
    directions = muon_directions([update] if flatten else update.unbind(), adjust_lr_fn, bf16)
    return directions[0] if flatten else torch.stack(directions)


def muon_directions(updates: Sequence[Tensor], adjust_lr_fn: str, bf16: bool | None) -> list[Tensor]:
    """`muon_direction` of updates that have the same `sides`, in batched matmuls."""
    wide = [_wide(update, bf16) for update in updates]
    orthogonal = [_newton_schulz(wide[0])] if len(wide) == 1 else _newton_schulz(torch.stack(wide)).unbind()
    return [_as_direction(*pair, adjust_lr_fn) for pair in zip(orthogonal, updates, strict=True)]


def sides(update: Tensor) -> tuple[int, int]:
    """The shorter and the longer side of the matrix that `update` counts as."""
    rows = len(update)
    columns = update.numel() // rows
    return min(rows, columns), max(rows, columns)


def _wide(update: Tensor, bf16: bool | None) -> Tensor:
    if bf16 is None:  # elsewhere bfloat16 is emulated, and many times slower than fp32
        bf16 = update.is_cuda and torch.cuda.get_device_capability(update.device) >= (8, 0)
    dtype = torch.bfloat16 if bf16 else torch.promote_types(update.dtype, torch.float32)
    matrix = update.flatten(1).to(dtype)
    return matrix.mT if len(matrix) > matrix.shape[1] else matrix


def _as_direction(wide: Tensor, update: Tensor, adjust_lr_fn: str) -> Tensor:
    matrix = wide if len(wide) == len(update) else wide.mT
    return matrix.to(update.dtype).reshape(update.shape) * RATE_ADJUSTMENTS[adjust_lr_fn](*matrix.shape)


def _newton_schulz(wide: Tensor) -> Tensor:
    """From X with norm 1, repeat X = a X + (b G + c G G) X, where G = X X^T. X is a matrix or a batch of them."""
    addmm = torch.addmm if wide.ndim == 2 else torch.baddbmm
    x = wide / wide.norm(dim=(-2, -1), keepdim=True).clamp(min=_SMALLEST_NORM)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = addmm(x, addmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x
