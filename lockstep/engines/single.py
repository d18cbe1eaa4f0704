"""One model, whole on every rank."""

import torch
from torch import Tensor

from lockstep.core.batch import Batch
from lockstep.core.trees import named_leaves, tree_map
from lockstep.engines.all_reduce import exchange
from lockstep.engines.compiling import compiled
from lockstep.engines.derivatives import Live, bind
from lockstep.engines.diagnosis import first_fault, health
from lockstep.engines.engine import Predict, one_member
from lockstep.engines.host import HostUpdate, suits_the_host
from lockstep.engines.learner import Learner
from lockstep.engines.seeding import StepSeeds
from lockstep.engines.state import State, restore
from lockstep.engines.update import update
from lockstep.optim.optimizer import Hyperparameters


class SingleEngine:
    def __init__(
        self, learner: Learner, state: State, hyperparameters: Hyperparameters, seeds: StepSeeds, compile: bool = False
    ) -> None:
        self._learner, self._state, self._seeds = learner, bind(learner, state), seeds
        self._hyperparameters = tree_map(lambda knob: knob.to(learner.device), hyperparameters)
        self._differentiate = Live(learner, compiled if compile else None)
        self._peek = learner.device.type == "cpu" or learner.optimizer.foreign
        # On a CPU the update is a few percent of a step that is worth compiling, and would double the wait.
        self._update = compiled(update) if compile and not self._peek else update
        self._on_host = HostUpdate(learner, self._state, self._hyperparameters) if suits_the_host(learner) else None
        if compile:
            torch.compiler.reset()  # a sweep's earlier jobs would count towards the limit on recompilations
        learner.network.train()

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        learner, inputs, targets = self._learner, batch.inputs[0], batch.targets[0]
        seen = {}
        if observe and learner.network.layers:
            self._seeds.enter(step)
            seen = health(learner, Live(learner), batch.share, self._state, inputs, targets)
        self._seeds.enter(step)
        gradients = learner.gradients(self._state, inputs, targets, batch.share, self._differentiate)
        if batch.share.world.size > 1:
            gradients = exchange(learner, self._state, gradients, batch.share)
        if self._on_host:
            seen = self._on_host(gradients, observe) | seen
        else:
            seen = self._update(learner, self._state, self._hyperparameters, gradients, peek=self._peek) | seen
        return one_member(seen) if observe else {}

    def predictor(self) -> Predict:
        return lambda inputs: self._learner.predict(self._state, inputs)[None]

    def diverged_at(self) -> Tensor:
        return self._state.diverged_at()[None]

    def find_nonfinite(self, member: int, batch: Batch, step: int) -> str | None:
        self._seeds.enter(step)
        return first_fault(self._learner, batch.share, self._state, batch.inputs[0], batch.targets[0])

    def weights(self) -> dict[str, Tensor]:
        return one_member(self._learner.export(self._state))

    def state(self) -> dict[str, Tensor]:
        return one_member(named_leaves(self._state))

    def load(self, state: dict[str, Tensor]) -> None:
        restore(self._state, state, 0)
