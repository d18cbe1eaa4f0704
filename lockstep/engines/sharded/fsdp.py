"""torch's FSDP2, which cuts every parameter along its first axis."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from lockstep.core.batch import Inputs
from lockstep.core.errors import UserError
from lockstep.core.pieces import is_dtensor
from lockstep.core.torch_private import BatchNormBase, pytree
from lockstep.core.world import World
from lockstep.modules.info import ModelInfo
from lockstep.precision.network import Network

_WORTH_A_MESSAGE = 2**16  # weights, in a layer that is in no block


@dataclass(frozen=True)
class Fsdp:
    reduce_micro_batches: bool = True  # or else the gradients stay whole until an update's last one
    divides_weights = True
    has_dtensors = True
    divides_nothing = False

    def __call__(self, network: Network, info: ModelInfo) -> "FsdpShards":
        return FsdpShards(network, info.self_contained, self.reduce_micro_batches)


class FsdpShards:
    def __init__(self, network: Network, self_contained: Collection[str], reduce_micro_batches: bool) -> None:
        self.shard_group = group = World.current()
        self._network: Any = network
        self._reduce_micro_batches = reduce_micro_batches
        model = network.model
        half = network.precision.half
        for name, weight in model.named_parameters():
            if not weight.ndim:
                raise UserError(f"FSDP2 cannot divide {name}, which has no axis. Shape it [1], or use engine=ddp.")

        in_fp32 = []
        narrow = MixedPrecisionPolicy()
        if half and half.whole_model:  # as in apex's O2, BatchNorm keeps fp32
            narrow = MixedPrecisionPolicy(half.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
            in_fp32 = [layer for layer in model.modules() if isinstance(layer, BatchNormBase) and layer.affine]
        self.gathering = [*in_fp32, *(unit for unit in _units(model, self_contained) if unit not in in_fp32)]
        mesh = init_device_mesh(network.device.type, (group.size,))
        for unit in (*self.gathering, network):  # each goes to the device, and is cut there, before the next
            for weight in unit.parameters():
                if not is_dtensor(weight):
                    weight.data = group.broadcast(weight.data.to(network.device)).contiguous()
            unit.register_forward_hook(_without_views)
            policy = MixedPrecisionPolicy() if unit in in_fp32 else narrow
            fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        # In torch 2.9, FSDP2's lazy set-up moves each padded shard to new memory. Run it before taking views of them.
        cast(Any, network)._get_fsdp_state()._lazy_init()

        self._parameters: dict[str, Any] = dict(model.named_parameters())
        self.pieces = {name: weight.detach().to_local().view(-1) for name, weight in self._parameters.items()}
        self.starts = {
            name: min(len(weight), group.rank * math.ceil(len(weight) / group.size)) * math.prod(weight.shape[1:])
            for name, weight in self._parameters.items()
        }

    def forward(self, inputs: Inputs) -> Tensor:
        return self._network(inputs)

    def backward(self, loss: Tensor, last: bool) -> None:
        self._network.set_requires_gradient_sync(last or self._reduce_micro_batches)
        loss.backward()

    def step(self, apply: Callable[[dict[str, Any]], Any]) -> Any:
        result = apply({n: w.grad.to_local().view(-1) for n, w in self._parameters.items() if w.grad is not None})
        self._network.zero_grad()
        return result

    def publish(self) -> None:
        """Every forward pass gathers the pieces afresh."""


def _without_views(_unit: nn.Module, _inputs: Any, outputs: Any) -> Any:
    """FSDP2 hooks a unit's outputs, and a view loses its hooks when the next layer changes it in place."""
    return pytree.tree_map_only(
        Tensor, lambda each: each.clone() if each.grad_fn and each._is_view() else each, outputs
    )


def _units(model: nn.Module, self_contained: Collection[str]) -> list[nn.Module]:
    """What is gathered at one time, innermost first: each block in a list of layers, and each large layer outside them.

    Whatever is in no unit, such as an embedding that is tied to the head, is gathered for the whole pass.
    """
    layers = {name: model.get_submodule(name) for name in self_contained}
    blocks = [
        name
        for name, layer in layers.items()
        if isinstance(model.get_submodule(name.rpartition(".")[0]), nn.ModuleList | nn.Sequential)
        and any(True for _ in layer.children())
        and any(True for _ in layer.parameters())
    ]
    in_a_block = tuple(f"{name}." for name in blocks)
    large = [
        name
        for name, layer in layers.items()
        if sum(map(torch.numel, layer.parameters(recurse=False))) >= _WORTH_A_MESSAGE
        and not name.startswith(in_a_block)
    ]
    return [layer for name, layer in reversed(layers.items()) if name in blocks or name in large]
