"""Everything that one member's training changes."""

from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.precision.loss_scale import LossScale
from lockstep.precision.scaling import History
from lockstep.precision.storage import Packed, Stored
from lockstep.trees import Tree, named_leaves, tree_map


class State(NamedTuple):
    """The paths to its tensors are their names in a checkpoint, so the fields belong to the stored format."""

    weights: dict[str, Stored]
    working: dict[str, Packed]  # level O3's FP8 copies
    buffers: dict[str, Tensor]  # and the parameters that are not trained
    moments: dict[str, dict[str, Stored]]
    average: dict[str, Tensor]
    history: History
    loss_scale: LossScale
    steps: Tensor  # batches taken
    updates: Tensor  # those not skipped: the clock of the schedule and of the bias correction
    alive: Tensor

    def diverged_at(self) -> Tensor:
        return (self.steps + 1) * ~self.alive


def commit(old: Tree, new: Tree, condition: Tensor | bool) -> None:
    """Write `new` into `old` if the condition holds. A condition that is a tensor stays on the device."""

    def write(target: Tensor, values: Tensor) -> None:
        if isinstance(condition, Tensor):
            values = torch.where(condition, values, target)
        target.copy_(values)

    if condition is not False:
        tree_map(write, old, new)


@torch.no_grad()
def restore(state: State, stored: dict[str, Tensor], members: slice | int) -> None:
    """Copy some members of a checkpoint into a state."""
    for name, tensor in named_leaves(state).items():
        tensor.copy_(stored[name][members])
