"""torch's FSDP2, which cuts every parameter along its first axis."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from lockstep.core.world import World
from lockstep.engines.learner import Learner
from lockstep.precision.linear import Operands


class FsdpShards:
    def __init__(self, learner: Learner) -> None:
        self.shard_group, self._network = World.current(), learner.network
        mesh = init_device_mesh(learner.device.type, (self.shard_group.size,))
        for unit in (*_units(learner), self._network):
            fully_shard(unit, mesh=mesh)
        parameters: dict[str, Any] = dict(self._network.model.named_parameters())
        self._parameters = {name: parameters[name] for name in learner.survey.trained}
        self.pieces = {name: weight.detach().to_local().view(-1) for name, weight in self._parameters.items()}
        self.starts = {
            name: min(shape[0], self.shard_group.rank * math.ceil(shape[0] / self.shard_group.size))
            * math.prod(shape[1:])
            for name, shape in learner.survey.trained.items()
        }

    def forward(self, inputs: Tensor, operands: Operands) -> Tensor:
        return self._network(inputs, operands)

    def backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()

    def step(self, apply: Callable[[dict[str, Tensor]], None]) -> None:
        apply({name: weight.grad.to_local().reshape(-1) for name, weight in self._parameters.items()})
        self._network.zero_grad()

    def publish(self) -> None:
        """Every forward pass gathers the pieces afresh."""


def _units(learner: Learner) -> list[nn.Module]:
    """What is gathered at one time, innermost first: each entry of a list of layers. Tied weights rule that out."""
    model, survey = learner.network.model, learner.survey
    if any(alias != name for alias, name in survey.aliases.items()):
        return []
    return [
        layer
        for name, layer in reversed(list(model.named_modules()))
        if survey.calls.get(name)
        and name
        and isinstance(model.get_submodule(name.rpartition(".")[0]), nn.ModuleList | nn.Sequential)
        and any(True for _ in layer.children())
        and any(True for _ in layer.parameters())
    ]
