"""One model whose tensors lie outside it, as they must where a storage level packs them."""

from functools import partial

from torch import Tensor

from lockstep.core.batch import Batch
from lockstep.core.trees import named_leaves, select, under
from lockstep.engines.all_reduce import BufferAverage, all_reduce_gradients
from lockstep.engines.compiling import compiled
from lockstep.engines.derivatives import bind, health_of, live, nonfinite_in
from lockstep.engines.engine import Predict, load_model_state, model_state, one_member
from lockstep.engines.learner import Gradients, Learner
from lockstep.engines.seeding import StepSeeds
from lockstep.engines.state import InitialState, State, restore, scored_weights
from lockstep.engines.update import update
from lockstep.modules.attributes import ExtraState
from lockstep.modules.tensors import fit_buffers, preserved


class FunctionalEngine:
    def __init__(self, learner: Learner, member: InitialState, seeds: StepSeeds, compile: bool = False) -> None:
        """`compile` is for the update. On a CPU that is a few percent of a step, and would double the wait."""
        device = learner.network.device
        self._learner = learner
        self._state = bind(learner, member.state)
        self._hyperparameters = member.hyperparameters_on(device)
        self._optimizer = member.optimizer
        self._seeds = seeds
        self._extra_state = ExtraState(learner.network.model)
        self._host_sync = device.type == "cpu" or member.optimizer is not None
        self._update = compiled(update) if compile and not self._host_sync else update

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        learner = self._learner
        state = self._state
        shard = batch.shard
        arguments = (partial(live, learner), shard, state, *batch.member(0))
        metrics = {}
        if observe and learner.network.layers and learner.settings.health_is_due(step):
            self._seeds.enter(step)
            with preserved(learner.network.model, parameters=True):
                metrics = health_of(learner, *arguments)
        self._seeds.enter(step)
        buffers = BufferAverage(dict(learner.network.model.named_buffers()) if shard.world.size > 1 else {})
        gradients = learner.gradients(*arguments)
        if shard.world.size > 1:
            changes = buffers.changes(state.buffers, shard.own / shard.total)
            grads, observed, sums = all_reduce_gradients(*gradients, state.weights, changes, shard.world)
            buffers.apply(state.buffers, sums)
            buffers.average_new(dict(learner.network.model.named_buffers()), shard.own / shard.total, shard.world)
            gradients = Gradients(grads, observed)
        own = self._update(learner, state, self._hyperparameters, gradients, None, self._optimizer, self._host_sync)
        return one_member(own | metrics) if observe else {}

    def _scored(self) -> State:
        return self._state._replace(average=scored_weights(self._state, self._optimizer))

    def predictor(self) -> Predict:
        state = self._scored()
        return lambda inputs: self._learner.predict(state, inputs)[None]

    def diverged_at(self) -> Tensor:
        return self._state.diverged_at()[None]

    def find_nonfinite(self, member: int, batch: Batch, step: int) -> str | None:
        self._seeds.enter(step)
        return nonfinite_in(self._learner, batch.shard, self._state, *batch.member(0))

    def weights(self) -> dict[str, Tensor]:
        return one_member(self._learner.extra_entries() | self._learner.export(self._scored()))

    def state(self) -> dict[str, Tensor]:
        state = {name: tensor.to_dense() for name, tensor in named_leaves(self._state).items()}
        state |= model_state(self._extra_state)
        return one_member(state | (self._optimizer.state() if self._optimizer else {}))

    def load(self, state: dict[str, Tensor]) -> None:
        own = select(state, 0)
        network = self._learner.network
        fit_buffers(network.model, under("buffers/", own), network.device)
        self._state.buffers.update(network.model.named_buffers())
        restore(self._state, state, 0)
        if self._optimizer:
            self._optimizer.load(own)
        load_model_state(network.model, own, network.device)
