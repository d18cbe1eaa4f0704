"""Data parallelism: after the backward pass the ranks add their gradients, and each then makes the same update.

torch's DistributedDataParallel hooks into `.grad`, which neither a vmapped ensemble nor an FP8 gradient has. So the
exchange is ours: one message a step. Any tensor here may have the member axis first.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.core.batch import BatchShard
from lockstep.core.world import World, flatten, unflatten
from lockstep.engines.learner import Gradients, Learner
from lockstep.engines.state import State
from lockstep.precision.storage import FP8, Packed, Stored


@torch.no_grad()
def exchange(learner: Learner, state: State, gradients: Gradients, share: BatchShard) -> Gradients:
    """The gradients of the whole batch, from this rank's. BatchNorm's statistics become their mean over the ranks."""
    world = share.world
    plain = {name: grad for name, grad in gradients.weights.items() if isinstance(grad, Tensor)}
    packed = {name: grad for name, grad in gradients.weights.items() if isinstance(grad, Packed)}
    moving = [state.buffers[name] for name in learner.survey.moving]
    weighted = [buffer * (share.own / share.total) for buffer in moving]
    loss, *sums = world.sum_all([gradients.loss, *plain.values(), *weighted])
    for buffer, mean in zip(moving, sums[len(plain) :], strict=True):
        buffer.copy_(mean)
    weights: dict[str, Stored] = dict(zip(plain, sums, strict=False))
    if packed:
        weights |= zip(packed, _sum_fp8(list(packed.values()), world), strict=True)
    readings = {key: world.max(amax) for key, amax in gradients.readings.items()}
    return gradients._replace(loss=loss, weights=weights, readings=readings)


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
    total = world.concatenate((world.transpose(slices).float().sum(0) / room).to(FP8))
    parts = unflatten(total[: len(flat)], shared)
    return [Packed(data, step * room) for data, step in zip(parts, steps, strict=True)]


def _along(per_member: Tensor, tensor: Tensor) -> Tensor:
    return per_member.reshape(*per_member.shape, *[1] * (tensor.ndim - per_member.ndim))
