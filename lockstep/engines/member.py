"""What a functional engine starts a member from."""

from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.engines.state import State
from lockstep.optim.lasting import LastingOptimizer
from lockstep.precision.storage import unpack


class Member(NamedTuple):
    state: State
    hyperparameters: dict[str, dict[str, float]]
    optimizer: LastingOptimizer | None  # its own, where no rules stand in for it

    def hyperparameters_on(self, device: torch.device) -> dict[str, dict[str, Tensor]]:
        return {
            group: {name: torch.tensor(float(value), device=device) for name, value in numbers.items()}
            for group, numbers in self.hyperparameters.items()
        }


def scored_weights(state: State, optimizer: LastingOptimizer | None) -> dict[str, Tensor]:
    """The weights that predictions use in place of the trained ones, if there are any."""
    if state.average or not optimizer:
        return state.average
    optimizer.point_at({name: unpack(weight) for name, weight in state.weights.items()})
    return optimizer.evaluation_weights()
