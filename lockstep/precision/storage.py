"""MS-AMP's levels: weights, gradients and moments kept in scaled 8- and 16-bit types."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.core.world import ALONE, World, flatten, unflatten
from lockstep.precision.formats import FP32_MAX, divide, floor_power_of_two

FP8 = torch.float8_e4m3fn


class Packed(NamedTuple):
    """Stands for `data * step`. `step` is the inverse scale, a power of two: checkpoints fix its name."""

    data: Tensor
    step: Tensor


Stored = Tensor | Packed


def pack(values: Tensor, dtype: torch.dtype, amax: Tensor | None = None) -> Packed:
    """Scale by 2 ** floor(log2(largest / amax)), and round. A value that is not finite makes the whole tensor NaN.

    A piece of a tensor is given the `amax` of the whole.
    """
    amax = _amax(values) if amax is None else amax
    scale = floor_power_of_two((torch.finfo(dtype).max * divide(1, amax)).clamp(max=2.0**126))
    return Packed((values * scale).to(dtype), torch.where(amax <= FP32_MAX, 1 / scale, torch.nan))


def unpack(stored: Stored) -> Tensor:
    return stored.data.float() * stored.step if isinstance(stored, Packed) else stored


def store(values: Tensor, dtype: torch.dtype | None) -> Stored:
    return values if dtype is None else pack(values, dtype)


def store_like(values: Tensor, model: Stored) -> Stored:
    return store(values, stored_dtype(model))


def stored_dtype(stored: Stored | None) -> torch.dtype | None:
    return stored.data.dtype if isinstance(stored, Packed) else None


def store_all(tensors: Sequence[tuple[Tensor, torch.dtype | None]], shard_group: World = ALONE) -> list[Stored]:
    """`store` for each pair. Each rank of the group has a piece of every tensor, and the amaxes share one message."""
    if shard_group.size == 1 or not any(dtype for _, dtype in tensors):
        return [store(values, dtype) for values, dtype in tensors]
    amaxes = iter(shard_group.max(torch.stack([_amax(values) for values, dtype in tensors if dtype])))
    return [pack(values, dtype, next(amaxes)) if dtype else values for values, dtype in tensors]


def _amax(values: Tensor) -> Tensor:
    return values.abs().amax() if values.numel() else values.new_zeros(())


def store_each(
    tensors: Mapping[str, Stored], dtypes: Mapping[str, torch.dtype | None], shard_group: World = ALONE
) -> dict[str, Any]:
    """Store the tensors that `dtypes` names, each in its type."""
    stored = store_all([(unpack(tensors[name]), dtype) for name, dtype in dtypes.items()], shard_group)
    return dict(zip(dtypes, stored, strict=True))


def gradient_sinks(weights: Mapping[str, Packed]) -> dict[str, Packed]:
    """Stand-ins that take the FP8 gradients of packed weights, and no memory."""
    if not weights:
        return {}
    zero = torch.zeros((), dtype=FP8, device=next(iter(weights.values())).data.device)
    return {name: Packed(zero.expand(w.data.shape), torch.zeros_like(w.step)) for name, w in weights.items()}


def zero_gradient(weight: Stored) -> Stored:
    if isinstance(weight, Tensor):
        return torch.zeros_like(weight)
    return Packed(torch.zeros_like(weight.data, dtype=FP8), torch.full_like(weight.step, 2.0**-126))


def sum_fp8(grads: Sequence[Packed], world: World) -> list[Packed]:
    """Only bytes travel. Each rank adds up one slice in fp32, rounds it once more, and hands it to the others."""
    steps = world.max(torch.stack([grad.step for grad in grads]))
    shared = [
        (grad.data.float() * _along(grad.step / step, grad.data)).to(FP8).view(torch.uint8)
        for grad, step in zip(grads, steps, strict=True)
    ]
    flat = flatten(shared)
    slices = F.pad(flat, (0, -len(flat) % world.size)).view(world.size, -1).view(FP8)
    room = 2 ** math.ceil(math.log2(world.size))  # for the sum of values that are each at the limit
    total = world.concatenate((world.all_to_all(slices).float().sum(0) / room).to(FP8))
    parts = unflatten(total[: len(flat)], shared)
    return [Packed(data, step * room) for data, step in zip(parts, steps, strict=True)]


def _along(per_member: Tensor, tensor: Tensor) -> Tensor:
    return per_member.reshape(*per_member.shape, *[1] * (tensor.ndim - per_member.ndim))


@dataclass(frozen=True)
class Level:
    """The types that a level stores in; None is fp32. The converted layers' weight gradients are always FP8."""

    master: torch.dtype | None  # a converted layer's weight, as the optimizer sees it
    working: torch.dtype | None  # a second copy of it for the matmuls
    moments: dict[str, torch.dtype]


NO_LEVEL = Level(None, None, {})
_SMALL_MOMENTS = {"exp_avg": FP8, "exp_avg_sq": torch.float16}
LEVELS = {
    "O1": Level(torch.float16, None, {}),
    "O2": Level(torch.float16, None, _SMALL_MOMENTS),
    "O3": Level(torch.float16, FP8, _SMALL_MOMENTS),
}
