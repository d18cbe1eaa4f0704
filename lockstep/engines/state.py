"""Everything that one member's training changes."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.core.trees import named_leaves, tree_map
from lockstep.optim.scheduled import ScheduledOptimizer
from lockstep.precision.delayed import History
from lockstep.precision.loss_scale import LossScale
from lockstep.precision.storage import FP8, Packed, Stored, unpack


class State(NamedTuple):
    """The paths to its tensors are their names in a checkpoint, so the fields belong to the stored format."""

    weights: dict[str, Stored]
    working: dict[str, Packed]  # level O3's FP8 copies
    buffers: dict[str, Tensor]  # and the frozen parameters
    moments: dict[str, dict[str, Stored]]  # by torch's name for each, and then by weight
    parameter_steps: dict[str, Tensor]  # the updates that reached each weight: the clock of its bias correction
    average: dict[str, Tensor]
    history: History
    loss_scale: LossScale
    steps: Tensor  # batches taken
    updates: Tensor  # those not skipped: the clock of the schedule
    alive: Tensor
    rounding_seed: Tensor  # of stochastic rounding

    def diverged_at(self) -> Tensor:
        return (self.steps + 1) * ~self.alive


def commit(old: Any, new: Any, condition: Tensor | bool) -> None:
    """Write `new` into `old` if the condition holds. A condition that is a tensor stays on the device."""
    if not isinstance(old, Tensor):
        tree_map(partial(commit, condition=condition), old, new)
    elif isinstance(condition, Tensor) and old.dtype == FP8:  # which the compiler's `where` does not take
        old.copy_(torch.where(condition, new.view(torch.uint8), old.view(torch.uint8)).view(FP8))
    elif isinstance(condition, Tensor):
        old.copy_(torch.where(condition, new, old))
    elif condition:
        old.copy_(new)


@torch.no_grad()
def restore(state: State, stored: Mapping[str, Tensor], members: slice | int) -> None:
    """Copy some members of a checkpoint into a state. Sparse buffers are constants, and are left alone."""
    for name, tensor in named_leaves(state).items():
        if tensor.layout == torch.strided:
            tensor.copy_(stored[name][members])


class InitialState(NamedTuple):
    """What a functional engine starts a member from."""

    state: State
    hyperparameters: dict[str, dict[str, float]]
    optimizer: ScheduledOptimizer | None  # its own, where no rules stand in for it

    def hyperparameters_on(self, device: torch.device) -> dict[str, dict[str, Tensor]]:
        return {
            group: {name: torch.tensor(float(value), device=device) for name, value in numbers.items()}
            for group, numbers in self.hyperparameters.items()
        }


def scored_weights(state: State, optimizer: ScheduledOptimizer | None) -> dict[str, Tensor]:
    """The weights that predictions use in place of the trained ones, if there are any."""
    if state.average or not optimizer:
        return state.average
    optimizer.point_at({name: unpack(weight) for name, weight in state.weights.items()})
    return optimizer.evaluation_weights()
