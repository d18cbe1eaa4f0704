"""torch's FSDP2, which cuts every parameter along its first axis."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from lockstep.core.batch import Inputs
from lockstep.core.world import World
from lockstep.precision.network import Network
from lockstep.precision.tape import Operands


class FsdpShards:
    def __init__(self, network: Network) -> None:
        self.shard_group = group = World.current()
        self._network = network
        self.gathering = _units(network.model, network.calls)
        mesh = init_device_mesh(network.device.type, (group.size,))
        for unit in (*self.gathering, network):
            fully_shard(unit, mesh=mesh)
        parameters: dict[str, Any] = dict(network.model.named_parameters())
        self._parameters = {name: parameters[name] for name in network.shapes}
        self.pieces = {name: weight.detach().to_local().view(-1) for name, weight in self._parameters.items()}
        self.starts = {
            name: min(shape[0], group.rank * math.ceil(shape[0] / group.size)) * math.prod(shape[1:])
            for name, shape in network.shapes.items()
        }

    def forward(self, inputs: Inputs, operands: Operands) -> Tensor:
        return self._network(inputs, operands)

    def backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()

    def step(self, apply: Callable[[dict[str, Tensor]], None]) -> None:
        apply({name: w.grad.to_local().reshape(-1) for name, w in self._parameters.items() if w.grad is not None})
        self._network.zero_grad()

    def publish(self) -> None:
        """Every forward pass gathers the pieces afresh."""


def _units(model: nn.Module, calls: Mapping[str, int]) -> list[nn.Module]:
    """What is gathered at one time, innermost first: each entry of a list of layers. Tied weights rule that out.

    Whatever is in no unit is gathered with the whole model, so a wrong estimate of the calls only costs memory.
    """
    if len(list(model.parameters())) < len(list(model.named_parameters(remove_duplicate=False))):
        return []
    return [
        layer
        for name, layer in reversed(list(model.named_modules()))
        if calls.get(name)
        and name
        and isinstance(model.get_submodule(name.rpartition(".")[0]), nn.ModuleList | nn.Sequential)
        and any(True for _ in layer.children())
        and any(True for _ in layer.parameters())
    ]
