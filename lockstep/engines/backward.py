"""One micro-batch forward and back, by ordinary autograd on a live network. The gradients stay in `.grad`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.core import torch_private
from lockstep.core.batch import Inputs
from lockstep.precision.network import Network
from lockstep.precision.tape import Operands
from lockstep.tasks.task import Task


class Observed(NamedTuple):
    """What passes show beside their gradients."""

    loss: Tensor  # the `total` of a `Loss`
    counted: Tensor | float
    readings: list[Tensor]  # of the converted layers, each [layers, calls, roles, readings]
    activations: dict[str, Tensor]  # if the network captures them

    def plus(self, part: "Observed", number: int, share: float) -> "Observed":
        """Add micro-batch `number`, which has this share of the samples."""
        return Observed(
            self.loss + part.loss * share,
            self.counted + part.counted * share,
            self.readings + part.readings,
            self.activations | {f"{number}/{name}": output for name, output in part.activations.items()},
        )

    def amaxes(self) -> Tensor:
        """[layers, roles], over all calls."""
        return torch.cat(self.readings, 1)[..., 0].amax(1)


NOTHING = Observed(0.0, 0.0, [], {})  # type: ignore[arg-type]

Forward = Callable[[Inputs, Operands], Tensor]


def forward_backward(
    network: Network,
    task: Task,
    inputs: Inputs,
    targets: Tensor,
    operands: Operands,
    factor: Tensor | float,
    forward: Forward | None = None,
    backward: Callable[[Tensor], object] = torch_private.backward,
) -> Observed:
    """Differentiate the loss times `factor`. A wrapper of the network brings its own `forward` and `backward`."""
    reads = operands.probe.shape[-1] > 0
    if reads:
        operands = operands._replace(probe=operands.probe.detach().requires_grad_())
    loss = task.loss((forward or network)(inputs, operands), targets)
    activations = network.activations()
    if loss.total.requires_grad:  # a model may skip all that it could train
        backward(loss.total if isinstance(factor, float) and factor == 1 else loss.total * factor)
    return Observed(loss.total.detach(), loss.counted, network.tape.readings() if reads else [], activations)
