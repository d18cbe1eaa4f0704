"""torch's FSDP2, which cuts every parameter along its first axis, and an optimizer's step on what that leaves."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.experimental import implicit_replication
from torch.overrides import TorchFunctionMode

from lockstep.core.batch import Inputs
from lockstep.core.errors import UserError
from lockstep.core.pieces import full_tensor, is_dtensor, slice_of
from lockstep.core.serialization import deserialize, serialize
from lockstep.core.torch_private import BatchNormBase, pytree
from lockstep.core.trees import tree_map
from lockstep.core.world import World
from lockstep.optim.groups import MakeOptimizer
from lockstep.optim.rules import SgdRule
from lockstep.optim.scheduled import OPTIMIZER_STATE, MakeScheduler, ScheduledOptimizer
from lockstep.precision.wrapper import PrecisionWrapper

_WORTH_A_MESSAGE = 2**16  # weights, in a layer that is in no block


class FsdpShards:
    def __init__(self, network: PrecisionWrapper, self_contained: Collection[str], reduce_micro_batches: bool) -> None:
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
        # `init_device_mesh` in torch 2.9 replaces gloo by NCCL, which refuses ranks that share a GPU.
        mesh = DeviceMesh.from_group(cast(dist.ProcessGroup, dist.group.WORLD), network.device.type)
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
        self.pieces = {name: _piece(weight) for name, weight in self._parameters.items()}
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
        result = apply({name: _piece(w.grad) for name, w in self._parameters.items() if w.grad is not None})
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


class _CompleteReductions(TorchFunctionMode):
    """A DTensor's norm or sum is at first only this rank's term, and `item()` would give that without a word."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__ and is_dtensor(args[0]):  # type: ignore[attr-defined]
            raise TypeError("it assigns to `.data`, which FSDP2 would not notice.")
        result = func(*args, **kwargs or {})
        return type(result)(map(_completed, result)) if type(result) in (list, tuple) else _completed(result)


def _completed(value: Any) -> Any:
    is_partial = is_dtensor(value) and any(placement.is_partial() for placement in value.placements)
    return value.redistribute(placements=[Replicate()]) if is_partial else value


class DTensorOptimizer(ScheduledOptimizer):
    """A torch optimizer on DTensors. It sees whole tensors, and each rank keeps its own piece of their state."""

    def __init__(
        self, model: nn.Module, make: MakeOptimizer, scheduler: MakeScheduler | None, starts: Mapping[str, int]
    ) -> None:
        """`starts` says where in each flattened parameter this rank's piece begins. DTensors have no fused SGD."""
        super().__init__(model, make, scheduler)
        self._starts = starts
        self.work_in_place(fuses=not any(isinstance(group.rule, SgdRule) for group in self.groups or ()))

    def step(self, *arguments: Any) -> None:
        kind = type(self.optimizer).__name__
        try:
            with self._as_whole_tensors():
                super().step(*arguments)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError, TypeError) as error:
            raise UserError(f"{kind} fails on FSDP2's DTensors: {error}\nUse engine=ddp.") from error

    @contextmanager
    def _as_whole_tensors(self) -> Iterator[None]:
        """Make an unknown optimizer's reductions span all ranks. Those with rules need no help."""
        with implicit_replication(), _CompleteReductions() if self.groups is None else nullcontext():
            yield

    @torch.no_grad()
    def evaluation_weights(self) -> dict[str, Tensor]:
        """This rank's shards of the weights to score and save."""
        if not self._has_modes:
            return {}
        pieces = {name: _piece(weight) for name, weight in self.parameters.items() if weight.requires_grad}
        trained = tree_map(torch.clone, pieces)
        with self._as_whole_tensors():
            self.optimizer.eval()
            scored = tree_map(torch.clone, pieces)
            self.optimizer.train()
        tree_map(Tensor.copy_, pieces, trained)
        return scored

    def state(self) -> dict[str, Tensor]:
        """Each entry under `moments/` is this rank's flat piece. All others are whole."""
        if self.groups is not None:
            return {name: _piece(tensor) if is_dtensor(tensor) else tensor for name, tensor in super().state().items()}
        moments: dict[str, Tensor] = {}
        stored = self._state_dict()
        rest = stored["state_dict"]["state"] = dict(stored["state_dict"]["state"])
        for number, name in self._numbered(stored).items():
            own = rest.get(number, {})
            divided = [key for key, value in own.items() if _is_cut_like(value, self.parameters[name])]
            moments |= {f"moments/{key}/{name}": _piece(own[key]) for key in divided}
            if divided:
                rest[number] = {key: value for key, value in own.items() if key not in divided}
        return moments | {OPTIMIZER_STATE: serialize(tree_map(full_tensor, stored))}

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Each entry under `moments/` is this rank's piece."""
        moments = {path: tensor for path, tensor in state.items() if path.startswith("moments/")}
        own = {**state, **{path: self._placed(piece, path.split("/", 2)[2]) for path, piece in moments.items()}}
        if self.groups is not None:
            super().load(own)
            return
        stored = deserialize(own[OPTIMIZER_STATE])
        for number, name in self._numbered(stored).items():
            entries = stored["state_dict"]["state"].get(number, {})
            entries.update({key: self._as_dtensors(value, name) for key, value in entries.items()})
        self._load_state_dict(self._with_moments(stored, own))

    def _as_dtensors(self, entry: Any, name: str) -> Any:
        """Of a weight's serialized state, cut what has the weight's shape, and replicate all else but numbers."""
        weight: Any = self.parameters[name]

        def convert(value: Any) -> Any:
            if not (isinstance(value, Tensor) and value.ndim):
                return value
            if value.shape == weight.shape:
                return self._placed(slice_of(value, self._starts[name], _piece(weight).numel()), name)
            return DTensor.from_local(value.to(weight.device), weight.device_mesh)

        return tree_map(convert, entry)

    def _placed(self, piece: Tensor, name: str) -> Tensor:
        moment = torch.empty_like(self.parameters[name], dtype=piece.dtype)
        _piece(moment).copy_(piece)
        return moment


def _piece(tensor: Any) -> Tensor:
    return tensor.detach().to_local().view(-1)


def _is_cut_like(value: Any, weight: Any) -> bool:
    return is_dtensor(value) and value.shape == weight.shape and value.placements == weight.placements
