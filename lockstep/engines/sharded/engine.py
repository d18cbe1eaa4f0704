"""One model whose weights, gradients and moments are divided among the ranks. No device ever has the whole of them.

FSDP2 or DeepSpeed moves the data. The update is the functional one, on each rank's flat piece of each tensor, with
norms and amaxes taken over all pieces. So clipping, the loss scale and the checkpoint are those of a single process.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.batch import Batch, Inputs
from lockstep.core.pieces import Divided, Pieces, gather_on_host, joined, slice_of
from lockstep.core.trees import named_leaves, tree_map, under
from lockstep.core.world import World
from lockstep.engines.all_reduce import BufferAverage, all_reduce_observed
from lockstep.engines.diagnosis import first_nonfinite, health
from lockstep.engines.engine import MODEL_STATE, JointPredict, Predict, load_model_state, model_state, one_member
from lockstep.engines.learner import Gradients, Learner, Leaves
from lockstep.engines.seeding import StepSeeds
from lockstep.engines.sharded.call_order import CallOrder
from lockstep.engines.sharded.saved_weights import without_saved_weights
from lockstep.engines.sharded.shards import Shards
from lockstep.engines.state import InitialState, State, restore
from lockstep.engines.step import Observed, forward_backward
from lockstep.engines.update import update
from lockstep.modules.attributes import ExtraState
from lockstep.modules.tensors import fit_buffers, preserved
from lockstep.optim.on_dtensors import DTensorOptimizer
from lockstep.optim.undivided import UndividedOptimizer
from lockstep.precision.arithmetic import READINGS
from lockstep.precision.storage import Packed, store_all, stored_dtype, unpack
from lockstep.precision.tape import Operands


class ShardedEngine:
    def __init__(
        self,
        learner: Learner,
        shards: Shards,
        member: InitialState,
        shapes: Mapping[str, torch.Size],
        seeds: StepSeeds,
        example: Inputs,
    ) -> None:
        """The member's state is made of the `shards`' pieces, of parameters that have these `shapes`.

        A rank that has run out of batches to score passes the `example` through the model, to serve the others.
        """
        assert member.optimizer is None or isinstance(member.optimizer, DTensorOptimizer | UndividedOptimizer)
        self._learner = learner
        self._network = learner.network
        self._shards = shards
        self._state = member.state
        self._hyperparameters = member.hyperparameters_on(member.state.steps.device)
        self._optimizer = member.optimizer
        self._shapes = shapes
        self._seeds = seeds
        self._example = example
        self._call_order = CallOrder(self._network.model, shards.gathering, World.current())
        self._extra_state = ExtraState(self._network.model)
        self._operands: list[Operands] = []
        self._network.register_forward_pre_hook(partial(_with_operands, self._operands))
        self._widen()

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        model = self._network.model
        shard = batch.shard
        metrics = {}
        if observe and self._network.layers and self._learner.settings.health_is_due(step):
            with preserved(model):
                metrics = health(self._network, self._passes(batch, step, len(READINGS)).readings)
                self._shards.step(lambda _: None)

        buffers = BufferAverage(dict(model.named_buffers()))
        observed = self._passes(batch, step)
        self._state.buffers.update(model.named_buffers())  # the model may have assigned new ones
        changes = buffers.changes(self._state.buffers, shard.own / shard.total)
        observed, sums = all_reduce_observed(observed, changes, shard.world)
        buffers.apply(self._state.buffers, sums)
        buffers.average_new(dict(model.named_buffers()), shard.own / shard.total, shard.world)

        self._shards.step(lambda means: metrics.update(self._update(means, observed, shard.world)))
        for name in self._state.weights:
            if f"gradient/{name}" in metrics:
                gradient = self._divided(name, metrics[f"gradient/{name}"])
                metrics[f"gradient/{name}"] = gather_on_host({name: gradient}, everywhere=True)[name][0]
        return one_member(metrics) if observe else {}

    def _passes(self, batch: Batch, step: int, readings: int | None = None) -> Observed:
        """Make a step's forward and backward passes. The library keeps the gradients until its `step`."""
        learner = self._learner
        shard = batch.shard
        passes_left = len(shard.micro_batches(learner.settings.micro_batch))

        def backward(loss: Tensor) -> None:
            nonlocal passes_left
            passes_left -= 1
            self._call_order.check()
            learner.check_frozen()
            self._shards.backward(loss, last=not passes_left)

        def differentiate(state: State, leaves: Leaves, inputs: Inputs, targets: Tensor, factor: Tensor) -> Gradients:
            arguments = (inputs, targets, learner.operands(state, leaves), factor, self._forward, backward)
            return Gradients({}, forward_backward(self._network, learner.settings.task, *arguments))

        self._seeds.enter(step)
        return learner.gradients(differentiate, shard, self._weightless(), *batch.member(0), readings).observed

    def _forward(self, inputs: Inputs, operands: Operands) -> Tensor:
        """A hook adds the operands, unseen by the library. That would wrap the probe, which then gets no `.grad`."""
        self._operands[:] = [operands]
        with without_saved_weights() if self._shards.gathering else nullcontext():
            return self._shards.forward(inputs)

    def _weightless(self) -> State:
        """The state without its weights, for a pass, which finds them in the network."""
        return self._state._replace(weights={}, working={})

    @torch.no_grad()
    def _update(self, means: dict[str, Any], observed: Observed, world: World) -> dict[str, Tensor]:
        # The libraries average. Making up for that in the loss would move the gradients before they are quantised.
        for mean in means.values():
            mean.mul_(world.size)
        device = self._state.steps.device
        loss, counted = (torch.as_tensor(value, device=device) for value in (observed.loss, observed.counted))
        gradients = Gradients(means, observed._replace(loss=loss, counted=counted))
        arguments = (self._learner, self._state, self._hyperparameters, gradients)
        metrics = update(
            *arguments,
            optimizer=self._optimizer,
            host_sync=device.type == "cpu",
            shard_group=self._shards.shard_group,
            starts=self._shards.starts,
        )
        self._widen()
        return {name: value.to(self._network.device) for name, value in metrics.items()}

    @torch.no_grad()
    def _widen(self) -> None:
        """Copy the weights that a storage level has rounded into the library's buffers, which are fp32."""
        for name, weight in self._state.weights.items():
            if isinstance(weight, Packed):
                self._shards.pieces[name].copy_(unpack(weight))

    def _scored_weights(self) -> dict[str, Tensor]:
        """The pieces that predictions use in place of the trained ones, if there are any."""
        return self._state.average or (self._optimizer.evaluation_weights() if self._optimizer else {})

    @contextmanager
    def _swapped(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        trained = {name: self._shards.pieces[name].clone() for name in weights}
        try:
            self._publish(weights)
            yield
        finally:
            self._publish(trained)

    def _publish(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in weights.items():
            self._shards.pieces[name].copy_(weight)
        if weights:
            self._shards.publish()

    def predictor(self) -> Predict:
        scored = self._scored_weights()
        pairs = [(weight, stored_dtype(self._state.weights[name])) for name, weight in scored.items()]
        weights = dict(zip(scored, map(unpack, store_all(pairs, self._shards.shard_group)), strict=True))
        operands = self._learner.operands(self._weightless(), self._learner.leaves(self._weightless(), 0))

        def predict(inputs: Inputs) -> Tensor:
            with preserved(self._network.model), self._swapped(weights), self._network.evaluating():
                outputs = self._forward(inputs, operands)
            self._call_order.check()
            return outputs[None]

        return JointPredict(predict, self._example, World.current())

    def diverged_at(self) -> Tensor:
        return self._state.diverged_at()[None]

    def find_nonfinite(self, member: int, batch: Batch, step: int) -> str | None:
        def replay() -> tuple[Tensor, dict[str, Tensor]]:
            grads: dict[str, Tensor] = {}
            loss = self._passes(batch, step).loss
            self._shards.step(lambda means: grads.update(tree_map(torch.clone, means)))
            return loss, grads

        return first_nonfinite(self._network, self._state.weights, replay)

    def _divided(self, name: str, values: Tensor) -> Divided:
        """This rank's values of something that is shaped like a parameter or a buffer, with the member axis."""
        if name not in self._shards.pieces:
            return values.detach()[None]
        shape = torch.Size([1, *self._shapes[name]])
        if self._shards.shard_group.size == 1 or not shape.numel():
            return values.detach().view(shape)
        return Pieces(shape, {self._shards.starts[name]: values.detach()})

    def own_weights(self) -> dict[str, Divided]:
        tensors = self._learner.export(self._state._replace(average=self._scored_weights()))
        divided = {alias: self._divided(name, tensors[alias]) for alias, name in self._learner.aliases.items()}
        return divided | one_member(self._learner.extra_entries())

    def own_state(self) -> dict[str, Divided]:
        tensors = named_leaves(self._state) | (self._optimizer.state() if self._optimizer else {})
        tensors |= model_state(self._extra_state)
        return {path: self._divided(_owner(path), tensor.to_dense()) for path, tensor in tensors.items()}

    def weights(self) -> dict[str, Tensor]:
        return gather_on_host(self.own_weights(), everywhere=True)

    def state(self) -> dict[str, Tensor]:
        return gather_on_host(self.own_state(), everywhere=True)

    def load(self, state: Mapping[str, Divided]) -> None:
        model = self._network.model
        pieces = self._shards.pieces
        stored = under("buffers/", dict(state))
        buffers = {name: joined(tensor)[0] for name, tensor in stored.items() if name not in pieces}
        fit_buffers(model, buffers, self._network.device)
        self._state.buffers.update(model.named_buffers())

        def own(path: str) -> Tensor:
            name = _owner(path)
            if name not in pieces:
                return joined(state[path])
            return slice_of(state[path], self._shards.starts[name], len(pieces[name]))[None]

        restore(self._state, {path: own(path) for path in named_leaves(self._state)}, 0)
        if self._optimizer:
            self._optimizer.load_divided(state)
        self._widen()
        self._shards.publish()
        extra = {path: joined(tensor)[0] for path, tensor in state.items() if path == MODEL_STATE}
        load_model_state(model, extra, self._network.device)


def _with_operands(operands: list[Operands], _network: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*arguments, *operands)


def _owner(path: str) -> str:
    """The name of the parameter or buffer whose shape an entry of the state has, if it has one's."""
    match path.split("/"):
        case ["weights" | "working" | "average" | "buffers", name] | ["weights" | "working", name, "data"]:
            return name
        case ["moments", _, name] | ["moments", _, name, "data"]:
            return name
    return ""
