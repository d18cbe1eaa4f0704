"""One model whose weights, gradients and moments are divided among the ranks.

FSDP2 or DeepSpeed moves the data. The update stays ours, on each rank's flat piece of each tensor, with norms and
amaxes taken over all pieces. So LAMB, clipping, the loss scale and the checkpoint are those of a single process.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lockstep.core.batch import Batch, Inputs
from lockstep.core.serialization import deserialize, serialize
from lockstep.core.trees import named_leaves, select, tree_map, under
from lockstep.core.world import World
from lockstep.engines.all_reduce import BufferAverage, all_reduce_observed
from lockstep.engines.backward import forward_backward
from lockstep.engines.call_order import CallOrder
from lockstep.engines.derivatives import bind, health_of, live, nonfinite_in
from lockstep.engines.engine import MODEL_STATE, Predict, one_member
from lockstep.engines.learner import Gradients, Learner, Leaves
from lockstep.engines.member import Member
from lockstep.engines.seeding import StepSeeds
from lockstep.engines.state import State, restore
from lockstep.engines.update import update
from lockstep.modules.attributes import ExtraState, write_extra_state
from lockstep.modules.tensors import fit_buffers, named_tensors
from lockstep.precision.network import Network
from lockstep.precision.storage import Packed, Stored, unpack
from lockstep.precision.tape import Operands


class Shards(Protocol):
    """A network as a library has divided it."""

    shard_group: World  # the ranks that each hold a piece of a tensor
    pieces: dict[str, Tensor]  # this rank's run of each flattened weight: the library's own fp32 memory
    starts: dict[str, int]  # where in the flattened weight it begins
    gathering: list[nn.Module]  # the modules whose every call is a message between the ranks

    def forward(self, inputs: Inputs, operands: Operands) -> Tensor: ...

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add to the gradients. `last` is the update's last micro-batch."""

    def step(self, apply: Callable[[dict[str, Tensor]], None]) -> None:
        """Call `apply` once, with the pieces of the gradients that there are, averaged over the ranks."""

    def publish(self) -> None:
        """Take notice of `pieces` that were changed outside a step."""


class ShardedEngine:
    def __init__(
        self, whole: Learner, divided: Learner, shard: Callable[[Network], Shards], member: Member, seeds: StepSeeds
    ) -> None:
        """`divided` trains. `whole` has a network of its own, where gathered weights are scored or inspected."""
        state, device, model = member.state, whole.network.device, divided.network.model
        self._whole = whole
        self._learner = divided
        self._seeds = seeds
        self._hyperparameters = member.hyperparameters_on(device)
        for name, tensor in named_tensors(model).items():
            tensor.data = unpack((state.buffers | state.weights)[name]).clone(memory_format=torch.contiguous_format)
        self._shards = shards = shard(divided.network)
        self._call_order = CallOrder(model, shards.gathering, World.current())
        self._extra_state = ExtraState(model)
        own = _by_weight(state, lambda name, tensor: self._piece(name, tensor).clone())
        self._state = own._replace(
            weights={name: w if isinstance(w, Packed) else shards.pieces[name] for name, w in own.weights.items()},
            buffers=own.buffers | dict(model.named_buffers()),
        )
        self._release()

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        learner, network, shard = self._learner, self._learner.network, batch.shard
        metrics = {}
        if observe and network.layers:
            with self._bound(step) as state:
                metrics = health_of(self._whole, partial(live, self._whole), shard, state, *batch.member(0))
        passes_left = len(shard.micro_batches(learner.settings.micro_batch))

        def backward(loss: Tensor) -> None:
            nonlocal passes_left
            passes_left -= 1
            self._call_order.check()
            learner.check_frozen()
            self._shards.backward(loss, last=not passes_left)

        def differentiate(state: State, leaves: Leaves, inputs: Inputs, targets: Tensor, factor: Tensor) -> Gradients:
            arguments = (inputs, targets, learner.operands(state, leaves), factor, self._shards.forward, backward)
            return Gradients({}, forward_backward(network, learner.settings.task, *arguments))

        self._seeds.enter(step)
        buffers = BufferAverage(dict(network.model.named_buffers()))
        weightless = self._state._replace(weights={}, working={})
        observed = learner.gradients(differentiate, shard, weightless, *batch.member(0)).observed
        self._state.buffers.update(network.model.named_buffers())  # the model may have assigned new ones
        changes = buffers.changes(self._state.buffers, shard.own / shard.total)
        observed, sums = all_reduce_observed(observed, changes, shard.world)
        buffers.apply(self._state.buffers, sums)
        buffers.average_new(dict(network.model.named_buffers()), shard.own / shard.total, shard.world)

        def apply(grads: dict[str, Any]) -> None:
            # The libraries average over the ranks. Undoing that in the loss would change how gradients are quantised.
            gradients = Gradients({name: grad * shard.world.size for name, grad in grads.items()}, observed)
            group = self._shards.shard_group
            metrics.update(update(learner, self._state, self._hyperparameters, gradients, shard_group=group))
            self._widen()

        self._shards.step(apply)
        for name in self._state.weights:
            if f"gradient/{name}" in metrics:
                metrics[f"gradient/{name}"] = self._gather(name, metrics[f"gradient/{name}"])
        return one_member(metrics) if observe else {}

    @torch.no_grad()
    def _widen(self) -> None:
        """The library's buffers are fp32, so under a storage level they get the rounded values."""
        for name, weight in self._state.weights.items():
            if isinstance(weight, Packed):
                self._shards.pieces[name].copy_(unpack(weight))

    def _piece(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.reshape(-1).narrow(0, self._shards.starts[name], len(self._shards.pieces[name]))

    def _gather(self, name: str, piece: Tensor) -> Tensor:
        """No two pieces overlap, so adding up their bytes is exact in every type."""
        tensor = piece.new_zeros(self._whole.network.shapes[name])
        self._piece(name, tensor).copy_(piece.detach())
        return self._shards.shard_group.sum(tensor.view(-1).view(torch.uint8)).view(piece.dtype).view(tensor.shape)

    def _gathered(self) -> State:
        whole = self._whole.network
        fit_buffers(whole.model, self._state.buffers, whole.device)
        write_extra_state(whole.model, self._extra_state.read(), whole.device)
        return _by_weight(self._state._replace(moments={}), self._gather)

    @contextmanager
    def _bound(self, step: int) -> Iterator[State]:
        state = self._gathered()
        self._seeds.enter(step)
        yield bind(self._whole, state._replace(buffers=tree_map(torch.clone, state.buffers)))
        self._release()

    def _release(self) -> None:
        for tensor in named_tensors(self._whole.network.model).values():
            tensor.data = tensor.new_zeros(()).expand(tensor.shape)

    def predictor(self) -> Predict:
        state = self._gathered()
        return lambda inputs: self._whole.predict(state, inputs)[None]

    def diverged_at(self) -> Tensor:
        return self._state.diverged_at()[None]

    def find_nonfinite(self, member: int, batch: Batch, step: int) -> str | None:
        with self._bound(step) as state:
            return nonfinite_in(self._whole, batch.shard, state, *batch.member(0))

    def weights(self) -> dict[str, Tensor]:
        return one_member(self._whole.export(self._gathered()) | self._whole.extra_entries())

    def state(self) -> dict[str, Tensor]:
        whole = _by_weight(self._state, lambda name, piece: self._gather(name, piece).cpu())
        state = named_leaves(tree_map(Tensor.cpu, whole))
        if extra := self._extra_state.read():
            state[MODEL_STATE] = serialize(extra)
        return one_member(state)

    def load(self, state: dict[str, Tensor]) -> None:
        network = self._learner.network
        stored = under("buffers/", select(state, 0))
        frozen = dict(network.model.named_parameters())  # which the library may have cut into pieces
        fit_buffers(network.model, {name: t for name, t in stored.items() if name not in frozen}, network.device)
        self._state.buffers.update(network.model.named_buffers())
        owners = named_leaves(_by_weight(self._state, lambda name, _: name))
        own = {
            path: self._piece(name, state[path][0])[None] if isinstance(name, str) else state[path]
            for path, name in owners.items()
        }
        restore(self._state, own, 0)
        self._widen()
        self._shards.publish()
        if MODEL_STATE in state:
            write_extra_state(network.model, deserialize(state[MODEL_STATE][0]) or {}, network.device)


def _by_weight(state: State, function: Callable[[str, Tensor], Any]) -> State:
    """Apply `function` to all that has the shape of a weight, given that weight's name."""

    def each(tensors: dict[str, Any]) -> dict[str, Any]:
        def one(name: str, stored: Stored) -> Any:
            packed = isinstance(stored, Packed)
            return Packed(function(name, stored[0]), stored[1]) if packed else function(name, unpack(stored))

        return {name: one(name, stored) for name, stored in tensors.items()}

    return state._replace(
        weights=each(state.weights),
        working=each(state.working),
        moments={moment: each(tensors) for moment, tensors in state.moments.items()},
        average=each(state.average),
    )
