"""MS-AMP's levels: weights, gradients and moments kept in scaled 8- and 16-bit types."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.core.world import ALONE, World
from lockstep.precision.formats import FP32_MAX, floor_power_of_two

FP8 = torch.float8_e4m3fn


class Packed(NamedTuple):
    """Stands for `data * step`, where the step is a power of two."""

    data: Tensor
    step: Tensor


Stored = Tensor | Packed


def pack(values: Tensor, dtype: torch.dtype, shard_group: World = ALONE) -> Packed:
    """Scale by 2 ** floor(log2(largest / amax)), and round. A value that is not finite makes the whole tensor NaN.

    Each of the `shard_group` has a piece of the tensor, which may be empty.
    """
    amax = shard_group.max(values.abs().amax() if values.numel() else values.new_zeros(()))
    scale = floor_power_of_two((torch.finfo(dtype).max / amax).clamp(max=2.0**126))
    return Packed((values * scale).to(dtype), torch.where(amax <= FP32_MAX, 1 / scale, torch.nan))


def unpack(stored: Stored) -> Tensor:
    return stored.data.float() * stored.step if isinstance(stored, Packed) else stored


def store(values: Tensor, dtype: torch.dtype | None) -> Stored:
    return values if dtype is None else pack(values, dtype)


def store_like(values: Tensor, model: Stored, shard_group: World = ALONE) -> Stored:
    return pack(values, model.data.dtype, shard_group) if isinstance(model, Packed) else values


@dataclass(frozen=True)
class Level:
    """The types that a level stores in; None is fp32. The converted layers' weight gradients are always FP8."""

    master: torch.dtype  # a converted layer's weight, as the optimizer sees it
    working: torch.dtype | None  # a second copy of it for the matmuls
    moments: dict[str, torch.dtype]


_SMALL_MOMENTS = {"exp_avg": FP8, "exp_avg_sq": torch.float16}
LEVELS = {
    "O1": Level(torch.float16, None, {}),
    "O2": Level(torch.float16, None, _SMALL_MOMENTS),
    "O3": Level(torch.float16, FP8, _SMALL_MOMENTS),
}
