"""Scale rules: how a block is brought into a small format's range. docs/precision.md has their formulas and sources.

Most need only the blocks' amaxes. The others take the blocks too, as [..., row blocks, height, inner blocks, width].
They add in a fixed order, which the native kernel shares, so that both make the same choices.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.precision.formats import E4M3, FP32_MAX, Format, divide, floor_power_of_two, round_to
from lockstep.precision.opaque import opaque

FOUR_OVER_SIX, FOUR_OVER_SIX_MSE, MS_EDEN = "four_over_six", "four_over_six_mse", "ms_eden"
COMPARING = (FOUR_OVER_SIX, FOUR_OVER_SIX_MSE)
TWO_LEVELS = ("two_level", *COMPARING, MS_EDEN)
_FLOOR = 1e-12  # torchao's, which keeps the scale of a zero tensor finite
_SMALLEST_NORMAL = 2.0**-126
_ROOMY_FACTOR = 256  # the largest block factor, where a rule needs room to raise it within E4M3
_EDEN_MARGIN = 17 / 16 * 0.93  # Quartet II's

OwnRule = Callable[[Tensor, Format], Tensor]


class Scales(NamedTuple):
    scale: Tensor  # what a block is multiplied by before it is rounded
    inverse: Tensor  # and afterwards
    unit: Tensor | None = None  # under two levels, the tensor's part of the inverse. The rest is a value of E4M3.


def _exact(amax: Tensor, format: Format) -> Scales:
    scale = divide(format.largest, amax.clamp(min=_FLOOR))
    return Scales(scale, divide(1, scale))


def _absmax(amax: Tensor, format: Format, full_range: bool = False) -> Scales:
    """`_exact` in the order of operations that is usual for integers.

    torchao's int8 rounds with the same floor but decodes without it, which shrinks the rows that reach it.
    """
    target = (format.largest - format.lowest) / 2 if full_range else format.largest
    inverse = divide(amax, target).clamp(min=_FLOOR)
    return Scales(divide(1, inverse), inverse)


def _power_of_two(amax: Tensor, format: Format) -> Scales:
    scale = floor_power_of_two(_exact(amax, format).scale)
    return Scales(scale, 1 / scale)


def _mx_ceil(amax: Tensor, format: Format) -> Scales:
    needed = divide(amax, format.largest).clamp(min=_SMALLEST_NORMAL)
    below = floor_power_of_two(needed)
    inverse = torch.where(below < needed, 2 * below, below)
    return Scales(1 / inverse, inverse)


def _mx_floor(amax: Tensor, format: Format) -> Scales:
    largest_exponent = math.floor(math.log2(format.largest))
    inverse = (floor_power_of_two(amax) * 2.0**-largest_exponent).clamp(min=_SMALLEST_NORMAL)
    return Scales(1 / inverse, inverse)


def _two_level(amax: Tensor, format: Format) -> Scales:
    """NVFP4's: an fp32 scale for the tensor, and an E4M3 one for each block. The order of operations is NVIDIA's."""
    tensor_scale = _tensor_scale(amax.amax(), E4M3.largest * format.largest)
    return _of_factors(round_to(E4M3, amax * (tensor_scale * (1 / format.largest))), tensor_scale)


def four_over_six(blocks: Tensor, amax: Tensor, format: Format, squared: bool) -> Scales:
    """Try each block with 1.5 times its factor too, and keep the smaller error, in TransformerEngine's order."""
    tensor_amax = amax.amax()
    target = _ROOMY_FACTOR * format.largest
    tensor_scale = _tensor_scale(tensor_amax, target)
    needed = divide(amax, format.largest) * tensor_scale
    six, four = round_to(E4M3, needed), round_to(E4M3, needed * 1.5)

    def error(factor: Tensor) -> Tensor:
        codes = round_to(format, blocks * _of_factors(factor, tensor_scale).scale)
        differences = divide(codes * factor * tensor_amax, target) - blocks
        return _sum_of_rows(_sum_in_order(differences * differences if squared else differences.abs()))

    return _of_factors(torch.where(error(four) < error(six), four, six), tensor_scale)


def ms_eden(blocks: Tensor, amax: Tensor, format: Format, run: int, noise: Tensor) -> Scales:
    """Quartet II's. Rounding to nearest shrinks or stretches each rotated `run` of values, and the factors undo that.

    They are rounded stochastically, by a `noise` for each block, which costs far less variance than that of the values.
    The authors' code takes the two inner products of the scaled blocks, and this takes them of the values.
    Both keep a bias where one outlier outweighs its run: about 0.5% for gradients with log-normal tails.
    """
    target = format.largest / _EDEN_MARGIN
    tensor_scale = _tensor_scale(amax.amax(), _ROOMY_FACTOR * target)
    factor = round_to(E4M3, amax * (tensor_scale * (1 / target)))
    factor = torch.where(factor == 0, 1.0, factor)
    scale = _of_factors(factor, tensor_scale).scale
    scaled = blocks * scale
    by_run = factor[..., 0].unflatten(-1, (-1, run // blocks.shape[-1]))

    def product_with(other: Tensor) -> Tensor:
        return _opaque_sum(_opaque_sum(scaled * other).reshape(by_run.shape) * (by_run * by_run))

    exact, rounded = product_with(scaled), product_with(round_to(format, scaled))
    corrected = (by_run * torch.where(rounded == 0, 1.0, divide(exact, rounded))).reshape(factor.shape)
    return _of_factors(round_to(E4M3, corrected, noise), tensor_scale)._replace(scale=scale)


def by_own_rule(rule: OwnRule, blocks: Tensor, amax: Tensor, format: Format) -> Scales:
    """The user's function sees each block's values along the last axis. It need not care for blocks of zeros."""
    values = blocks.transpose(-3, -2).flatten(-2) if amax.ndim else blocks.flatten()
    scale = rule(values, format)
    if not isinstance(scale, Tensor) or scale.shape not in (values.shape[:-1], (*values.shape[:-1], 1)):
        found = f"one shaped {list(scale.shape)}" if isinstance(scale, Tensor) else f"a {type(scale).__name__}"
        raise UserError(
            f"For blocks shaped {list(values.shape)}, a scale rule must return a tensor shaped "
            f"{list(values.shape[:-1])}, not {found}. Reduce over the last axis, as in blocks.abs().amax(-1)."
        )
    scale = torch.where(amax == 0, FP32_MAX, scale.float().reshape(amax.shape).clamp(max=FP32_MAX))
    return Scales(scale, divide(1, scale))


def _tensor_scale(amax: Tensor, target: float) -> Tensor:
    scale = divide(target, amax).clamp(max=FP32_MAX)
    return torch.where((amax == 0) | (scale == 0), 1.0, scale)


def _of_factors(factor: Tensor, tensor_scale: Tensor) -> Scales:
    unit = divide(1, tensor_scale)
    inverse = factor * unit
    return Scales(divide(1, inverse).clamp(max=FP32_MAX), inverse, unit)


def _sum_in_order(values: Tensor) -> Tensor:
    total, *others = values.split(1, -1)
    for other in others:
        total = total + other
    return total if others else total.clone()


_opaque_sum = opaque("sum_in_order", _sum_in_order)


def _sum_of_rows(blocks: Tensor) -> Tensor:
    """Add the lower half of each block to the upper one, until one row is left."""
    while (height := blocks.shape[-3]) > 1:
        upper, lower = F.pad(blocks, (0, 0, 0, 0, 0, height % 2)).chunk(2, -3)
        blocks = upper + lower
    return blocks


AMAX_RULES: dict[str, Callable[[Tensor, Format], Scales]] = {
    "exact": _exact,
    "absmax": _absmax,
    "full_range": partial(_absmax, full_range=True),
    "power_of_two": _power_of_two,
    "mx_ceil": _mx_ceil,
    "mx_floor": _mx_floor,
    "two_level": _two_level,
}
