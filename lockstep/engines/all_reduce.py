"""What the ranks add up after the passes of a step. Any tensor here may have the member axis first.

torch's DistributedDataParallel hooks into `.grad`, which neither a stack nor an FP8 gradient has. So the functional
step sends its gradients itself, in one message.
"""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.core.world import World, flatten, unflatten
from lockstep.engines.step import Observed
from lockstep.precision.storage import FP8, Packed, Stored


class BufferAverage:
    """Makes running statistics their mean over the ranks. The ranks add up changes, so constants keep their bits."""

    def __init__(self, buffers: Mapping[str, Tensor]) -> None:
        """Takes the buffers as they are before the passes."""
        self._before = {name: b.clone() for name, b in buffers.items() if b.is_floating_point() and not b.is_sparse}

    def changes(self, buffers: Mapping[str, Tensor], share: float) -> list[Tensor]:
        """This rank's terms. They are zero for a buffer that a pass has resized."""
        return [
            torch.where(buffers[name] == before, 0, (buffers[name] - before) * share)
            if self._comparable(name, buffers)
            else torch.zeros_like(before)
            for name, before in self._before.items()
        ]

    def apply(self, buffers: Mapping[str, Tensor], sums: Sequence[Tensor]) -> None:
        for (name, before), change in zip(self._before.items(), sums, strict=True):
            if self._comparable(name, buffers):
                # Where a running minimum has left its initial infinity, there is no change to add.
                buffers[name].copy_(torch.where(change.isfinite(), before + change, buffers[name]))

    def average_new(self, buffers: Mapping[str, Tensor], share: float, world: World) -> None:
        """Average the buffers that a pass has created or resized, where the ranks agree on their shapes."""
        floats = {name: b for name, b in buffers.items() if b.is_floating_point() and not b.is_sparse}
        new = {
            name: b.shape
            for name, b in floats.items()
            if name not in self._before or not self._comparable(name, floats)
        }
        if not world.any(bool(new)):
            return
        everywhere = world.gather(new)
        for name in [name for name in new if all(own.get(name) == new[name] for own in everywhere)]:
            first = world.broadcast(floats[name])
            floats[name].copy_(first + world.sum(torch.where(floats[name] == first, 0, (floats[name] - first) * share)))

    def _comparable(self, name: str, buffers: Mapping[str, Tensor]) -> bool:
        return name in buffers and buffers[name].shape == self._before[name].shape


def all_reduce_observed(observed: Observed, others: Sequence[Tensor], world: World) -> tuple[Observed, list[Tensor]]:
    """The whole batch's loss, count and amaxes, and the sums of the `others`, which travel in the same message."""
    counted = torch.zeros_like(observed.loss) + observed.counted
    loss, count, *sums = world.sum_all([observed.loss, counted, *others, *observed.numbers.values()])
    numbers = dict(zip(observed.numbers, sums[len(others) :], strict=True))
    readings = [world.max(torch.cat(observed.readings, -3).amax(-3, keepdim=True))] if observed.readings else []
    return Observed(loss, count, readings, observed.activations, numbers), sums[: len(others)]


@torch.no_grad()
def all_reduce_gradients(
    grads: Mapping[str, Stored],
    observed: Observed,
    weights: Mapping[str, Stored],
    others: Sequence[Tensor],
    world: World,
) -> tuple[dict[str, Stored], Observed, list[Tensor]]:
    """The gradients of the whole batch, for those of the `weights` that a pass on some rank has reached."""
    filled = {name: grads[name] if name in grads else zero_gradient(weight) for name, weight in weights.items()}
    plain = {name: grad for name, grad in filled.items() if isinstance(grad, Tensor)}
    packed = {name: grad for name, grad in filled.items() if isinstance(grad, Packed)}
    reached = torch.tensor([name in grads for name in weights]).to(observed.loss, non_blocking=True)
    observed, (reached, *sums) = all_reduce_observed(observed, [reached, *plain.values(), *others], world)
    totals: dict[str, Stored] = dict(zip(plain, sums, strict=False))
    if packed:
        totals |= zip(packed, _sum_fp8(list(packed.values()), world), strict=True)
    if len(grads) < len(weights):
        totals = {name: totals[name] for name, ranks in zip(weights, reached.tolist(), strict=True) if ranks}
    return totals, observed, sums[len(plain) :]


def zero_gradient(weight: Stored) -> Stored:
    if isinstance(weight, Tensor):
        return torch.zeros_like(weight)
    return Packed(torch.zeros_like(weight.data, dtype=FP8), torch.full_like(weight.step, 2.0**-126))


def _sum_fp8(grads: Sequence[Packed], world: World) -> list[Packed]:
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
