"""Scaling recipes: how an operand is brought into a small format's range.

An operand is a matrix whose last axis is the inner dimension of its matmul.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.precision.formats import E4M3, E5M2, Format, floor_power_of_two

ROLES = ("input", "weight", "gradient")
INPUT, WEIGHT, GRADIENT = range(3)
MX_BLOCK = 32
FP32_MAX = torch.finfo(torch.float32).max
_SMALLEST_AMAX = 1e-12  # torchao's floor, which keeps the scale of a zero tensor finite


class Quantized(NamedTuple):
    """Stands for `values * inverse_scale`. Both are fp32, and the values lie on the format's grid."""

    values: Tensor  # [rows, inner], or [rows, blocks, 32] for MX
    inverse_scale: Tensor  # one number, or one for each run along the values' last axis
    format: Format

    def dequantized(self) -> Tensor:
        return (self.values * self.inverse_scale).flatten(1)


@dataclass(frozen=True)
class Recipe:
    """The arithmetic of a quantised linear layer. docs/precision.md has each scaling's formula."""

    scaling: Literal["delayed", "current", "rowwise", "mx"]
    forward: Format = E4M3
    backward: Format = E5M2
    stochastic: bool = False  # rounds gradients stochastically
    margin: int = 0
    history: int = 1024
    most_recent: bool = False

    @property
    def per_tensor(self) -> bool:
        return self.scaling in ("delayed", "current")

    def format(self, role: int) -> Format:
        return self.backward if role == GRADIENT else self.forward

    def grouped(self, operand: Tensor) -> Tensor:
        """The operand in fp32, with the values that share a scale along its last axis unless they all share one."""
        operand = operand.float()
        if self.scaling == "mx":
            return F.pad(operand, (0, -operand.shape[-1] % MX_BLOCK)).unflatten(-1, (-1, MX_BLOCK))
        return operand

    def amax(self, grouped: Tensor) -> Tensor:
        return grouped.abs().amax() if self.per_tensor else grouped.abs().amax(-1, keepdim=True)

    def scale(self, amax: Tensor, role: int, delayed: Tensor) -> Tensor:
        """What the operand is multiplied by before it is rounded. `delayed` has a scale for each role."""
        largest = self.format(role).largest
        if self.scaling == "delayed":
            return delayed[role]
        if self.scaling == "mx":
            needed = (amax / largest).clamp(min=2.0**-126)
            below = floor_power_of_two(needed)
            return 1 / torch.where(below < needed, 2 * below, below)
        scale = _divide(largest, amax.clamp(min=_SMALLEST_AMAX))
        return floor_power_of_two(scale) if self.scaling == "rowwise" else scale

    def quantize(self, operand: Tensor, role: int, delayed: Tensor) -> Quantized:
        grouped, format = self.grouped(operand), self.format(role)
        amax = self.amax(grouped)
        scale = self.scale(amax, role, delayed)
        values = format.round(grouped * scale, self.stochastic and role == GRADIENT)
        # Rounding saturates, which would hide a real overflow from the loss scaler. The inverse scale carries it.
        return Quantized(values, torch.where(amax <= FP32_MAX, 1 / scale, torch.nan), format)


def _divide(number: float, tensor: Tensor) -> Tensor:
    """`number / tensor` rounded once. The operator takes a reciprocal first, and so rounds twice."""
    return torch.full_like(tensor, number) / tensor


class History(NamedTuple):
    """The state of delayed scaling, for all converted layers. Other recipes keep it for no steps, and ignore it."""

    scales: Tensor  # [layers, roles]
    amaxes: Tensor  # [layers, roles, steps], oldest first

    @classmethod
    def start(cls, layers: int, steps: int, device: torch.device) -> "History":
        shape = (layers, len(ROLES))
        return cls(torch.ones(shape, device=device), torch.zeros((*shape, steps), device=device))

    def after(self, amax: Tensor, recipe: Recipe) -> "History":
        """TransformerEngine's rule, given this step's amax: scale = largest / amax over the window / 2 ** margin."""
        amaxes = torch.cat([self.amaxes[..., 1:], amax[..., None]], -1)
        chosen = amax if recipe.most_recent else amaxes.amax(-1)
        fitted = torch.stack([_divide(recipe.format(r).largest, chosen[..., r]) for r in range(len(ROLES))], -1)
        fitted = (fitted * 2.0**-recipe.margin).clamp(max=FP32_MAX)
        return History(torch.where((chosen > 0) & (chosen <= FP32_MAX), fitted, self.scales), amaxes)
