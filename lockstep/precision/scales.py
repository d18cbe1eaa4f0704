"""Scale rules: how a block is brought into a small format's range. docs/precision.md has their formulas and sources.

Each takes the blocks' amaxes, and gives what a block is multiplied by before it is rounded, and what undoes that.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lockstep.precision.formats import E4M3, FP32_MAX, Format, floor_power_of_two, round_to

_SMALLEST_AMAX = 1e-12  # torchao's floor, which keeps the scale of a zero tensor finite
_SMALLEST_NORMAL = 2.0**-126


def _exact(amax: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    scale = _divide(format.largest, amax.clamp(min=_SMALLEST_AMAX))
    return scale, 1 / scale


def _power_of_two(amax: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    scale = floor_power_of_two(_exact(amax, format)[0])
    return scale, 1 / scale


def _mx_ceil(amax: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    needed = (amax / format.largest).clamp(min=_SMALLEST_NORMAL)
    below = floor_power_of_two(needed)
    inverse_scale = torch.where(below < needed, 2 * below, below)
    return 1 / inverse_scale, inverse_scale


def _mx_floor(amax: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    largest_exponent = math.floor(math.log2(format.largest))
    inverse_scale = (floor_power_of_two(amax) * 2.0**-largest_exponent).clamp(min=_SMALLEST_NORMAL)
    return 1 / inverse_scale, inverse_scale


def _two_level(amax: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """NVFP4's: an fp32 scale for the tensor, and an E4M3 one for each block. The order of operations is NVIDIA's."""
    tensor_amax = amax.amax()
    tensor_scale = _divide(E4M3.largest * format.largest, tensor_amax).clamp(max=FP32_MAX)
    tensor_scale = torch.where((tensor_amax == 0) | (tensor_scale == 0), 1.0, tensor_scale)
    block_factor = round_to(E4M3, amax * (tensor_scale * (1 / format.largest)))
    inverse_scale = block_factor * (1 / tensor_scale)
    return (1 / inverse_scale).clamp(max=FP32_MAX), inverse_scale


def _divide(number: float, tensor: Tensor) -> Tensor:
    """`number / tensor` rounded once. The operator takes a reciprocal first, and so rounds twice."""
    return torch.full_like(tensor, number) / tensor


SCALE_RULES: dict[str, Callable[[Tensor, Format], tuple[Tensor, Tensor]]] = {
    "exact": _exact,
    "power_of_two": _power_of_two,
    "mx_ceil": _mx_ceil,
    "mx_floor": _mx_floor,
    "two_level": _two_level,
}
