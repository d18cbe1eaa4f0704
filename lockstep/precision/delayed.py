"""Delayed scaling: a tensor's scale comes from its amaxes in earlier steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.precision.casts import DELAYED, NO_HISTORY
from lockstep.precision.formats import FP32_MAX, divide
from lockstep.precision.recipes import ROLES, Recipe, casts_of


@dataclass(frozen=True)
class Window:
    steps: int = 1024
    margin: int = 0
    most_recent: bool = False


def delayed_ranges(layers: Sequence[Sequence[Recipe]], device: torch.device) -> Tensor:
    """[layers, roles]: the largest value of the format that a layer's recipes scale a tensor for with a delay, or 1."""

    def largest(recipes: Sequence[Recipe], role: int) -> float:
        casts = [cast for recipe in recipes for of, cast in casts_of(recipe) if of == role and cast.scale == DELAYED]
        return min((cast.format.largest for cast in casts), default=1.0)

    ranges = [[largest(recipes, role) for role in range(len(ROLES))] for recipes in layers]
    return torch.tensor(ranges, dtype=torch.float32, device=device)


class History(NamedTuple):
    """The state of delayed scaling, for all converted layers. Other recipes keep it for no steps, and ignore it."""

    scales: Tensor  # [layers, roles]
    amaxes: Tensor  # [layers, roles, steps], oldest first

    @classmethod
    def start(cls, layers: int, steps: int, device: torch.device) -> "History":
        scales = torch.full((layers, len(ROLES)), NO_HISTORY, dtype=torch.float32, device=device)
        return cls(scales, scales.new_zeros(*scales.shape, steps))

    def after(self, amax: Tensor, largest: Tensor, window: Window) -> "History":
        """TransformerEngine's rule, given this step's amax: scale = largest / amax over the window / 2 ** margin."""
        amaxes = torch.cat([self.amaxes[..., 1:], amax[..., None]], -1)
        chosen = amax if window.most_recent else amaxes.amax(-1)
        fitted = (divide(largest, chosen) * 2.0**-window.margin).clamp(max=FP32_MAX)
        return History(torch.where((chosen > 0) & (chosen <= FP32_MAX), fitted, self.scales), amaxes)
