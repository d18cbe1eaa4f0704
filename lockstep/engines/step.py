"""What a step does wherever it runs: it passes each micro-batch forward and back, and decides on the update.

Only where the tensors lie, and who applies the update, differs between the engines.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.core import torch_private
from lockstep.core.batch import BatchShard, Inputs, collated
from lockstep.core.trees import select
from lockstep.optim.schedule import Schedule
from lockstep.precision.loss_scale import LossScale, LossScaling
from lockstep.precision.network import Network
from lockstep.precision.tape import Operands
from lockstep.tasks.loss import reciprocal
from lockstep.tasks.task import Task

Number = Any  # a float where the host decides, and a tensor where the device does
Forward = Callable[[Inputs, Operands], Tensor]


@dataclass(frozen=True)
class StepSettings:
    """What all members share."""

    task: Task
    micro_batch: int  # the most samples in one pass
    schedule: Schedule = field(default_factory=Schedule)
    ema: float | None = None
    reads_health: bool = True  # whether an observed step may make a further pass, for the readings of quantised layers
    health_every: int = 1  # steps
    last_step: int | None = None

    def health_is_due(self, step: int) -> bool:
        return self.reads_health and (step % self.health_every == 0 or step == self.last_step)


class Limits(NamedTuple):
    """One member's gradient clipping and warm-up."""

    clip_norm: float | None = None
    warmup_steps: int = 0


class Observed(NamedTuple):
    """The loss, count, amaxes and activations of a step, or of a part of it."""

    loss: Tensor  # the `total` of a `Loss`
    counted: Tensor | float
    readings: list[Tensor]  # of the converted layers, each [layers, calls, roles, readings]
    activations: dict[str, Tensor]  # if the network captures them
    numbers: dict[str, Tensor]  # that the objective reports beside its loss

    def plus(self, part: "Observed", number: int, share: float) -> "Observed":
        """Add micro-batch `number`, which has this share of the samples."""
        return Observed(
            self.loss + part.loss * share,
            self.counted + part.counted * share,
            self.readings + part.readings,
            self.activations | {f"{number}/{name}": output for name, output in part.activations.items()},
            {name: self.numbers.get(name, 0.0) + value * share for name, value in part.numbers.items()},
        )

    def amaxes(self) -> Tensor:
        """[layers, roles], over all calls."""
        return torch.cat(self.readings, 1)[..., 0].amax(1)


class MicroBatch(NamedTuple):
    inputs: Inputs
    targets: Tensor
    share: float = 1.0  # of the whole batch's samples
    number: int = 0
    is_last: bool = True


class Decision(NamedTuple):
    alive: Number  # whether the member has not diverged
    finite: Number  # whether the gradients are; if not, a dynamic loss scale skips the step
    unscale: Number  # turns the summed gradients into the true ones
    factor: Number  # does that, and clips them
    metrics: dict[str, Number]


def times(value: Number, factor: Number) -> Number:
    """A factor of exactly 1.0 costs no operation."""
    return value if isinstance(factor, float) and factor == 1 else value * factor


def forward_backward(
    network: Network,
    task: Task,
    inputs: Inputs,
    targets: Tensor,
    operands: Operands,
    factor: Number,
    forward: Forward | None = None,
    backward: Callable[[Tensor], object] = torch_private.backward,
) -> Observed:
    """Add to `.grad` that of the loss times `factor`. A wrapper of the network brings its `forward` and `backward`."""
    reads = operands.probe.shape[-1] > 0
    if reads:
        operands = operands._replace(probe=operands.probe.detach().requires_grad_())
    loss = task.loss((forward or network)(inputs, operands), targets)
    activations = network.activations()
    if loss.total.requires_grad:  # a model may skip all that it could train
        backward(times(loss.total, factor))
    readings = network.tape.readings() if reads else []
    return Observed(loss.total.detach(), loss.counted, readings, activations, loss.numbers)


def accumulate(
    differentiate: Callable[[MicroBatch], Observed],
    inputs: Inputs,
    targets: Tensor,
    shard: BatchShard,
    size: int,
    captures: bool,
) -> Observed:
    """Pass this rank's samples in micro-batches of at most `size`, however unevenly they fall into those."""
    if shard.total <= size and shard.world.size == 1 and not captures:
        return differentiate(MicroBatch(*collated(inputs, targets)))
    observed = Observed(0.0, 0.0, [], {}, {})  # type: ignore[arg-type]
    parts = shard.micro_batches(size)
    for number, (samples, share) in enumerate(parts):
        part = MicroBatch(*collated(*select((inputs, targets), samples)), share, number, number == len(parts) - 1)
        observed = observed.plus(differentiate(part), number, share)
    return observed


def decide(
    observed: Observed,
    grad_norm: Number,
    alive: Number,
    task: Task,
    scaling: LossScaling,
    scale: LossScale,
    clip_norm: Number | None,
) -> Decision:
    """Unscale, check and clip. The loss and `grad_norm` are those of the passes, before the count and the scale."""
    on_host = isinstance(grad_norm, float)
    loss: Number
    loss, counted = (float(observed.loss), float(observed.counted)) if on_host else observed[:2]
    unscale = reciprocal(counted) if task.counts else 1.0
    metrics = {"train/loss": times(loss, unscale)}
    if scaling.enabled:
        unscale = unscale / (scale.value.item() if on_host else scale.value)
        metrics["train/loss_scale"] = scale.value.clone()
    metrics["train/grad_norm"] = grad_norm = times(grad_norm, unscale)
    metrics |= {f"train/{name}": value for name, value in observed.numbers.items()}
    factor = unscale
    if clip_norm is not None:
        allowed = clip_norm / (grad_norm + 1e-6)
        factor = times(min(allowed, 1.0) if on_host else allowed.clamp(max=1), unscale)
    finite = grad_norm < math.inf
    alive = alive & (abs(loss) < math.inf) & scaling.survives(scale, finite)
    return Decision(bool(alive) if on_host else alive, finite, unscale, factor, metrics)


def captured(observed: Observed, gradients: dict[str, Tensor], decision: Decision) -> dict[str, Tensor]:
    """What a parity check reads of a step: the layers' outputs, and the gradients before they are clipped."""
    outputs = {f"output/{name}": output for name, output in observed.activations.items()}
    return outputs | {f"gradient/{name}": grad * decision.unscale for name, grad in gradients.items()}
