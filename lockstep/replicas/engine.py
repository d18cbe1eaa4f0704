"""One model under a layout: a stack whose members are this rank's replicas, and share their gradients by group."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from lockstep.core.batch import Batch, BatchShard
from lockstep.core.trees import tree_map
from lockstep.engines.engine import BY_REPLICA, Predict, one_member
from lockstep.engines.learner import Learner
from lockstep.engines.seeding import StepSeeds
from lockstep.engines.stacked import Block, StackedEngine
from lockstep.engines.stacking import over_members
from lockstep.engines.state import State
from lockstep.optim.optimizer import Hyperparameters
from lockstep.optim.rules import squared_norm
from lockstep.precision.storage import store_like, unpack
from lockstep.replicas.layout import shards_of
from lockstep.replicas.local import LocalReplicas, loss_metrics


class _Stack(StackedEngine):
    def __init__(
        self,
        learner: Learner,
        start: Callable[[int], State],
        hyperparameters: Hyperparameters,
        seeds: StepSeeds,
        replicas: LocalReplicas,
        compile: bool,
    ) -> None:
        size, first = learner.micro_batch * replicas.layout.accumulate if compile else None, replicas.own.start
        super().__init__(
            learner, lambda k: start(first + k), [hyperparameters] * replicas.count, seeds, size, one_block=True
        )
        self.replicas, self.rows = replicas, self._blocks[0].state
        self.losses = torch.zeros(replicas.count)  # in the last update

    def _step_block(self, block: Block, share: BatchShard, inputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        replicas, world, layout = self.replicas, self.replicas.world, self.replicas.layout
        own = self._mapped(self._gradients, share, block.state, inputs, targets)
        self.losses = own.loss

        def everywhere(value: Tensor) -> Tensor:
            return value.expand(replicas.count, *value.shape)

        # A replica's gradient is already the mean over its micro-batches.
        sums = replicas.group_sums({name: over_members(unpack)(grad) for name, grad in own.weights.items()})
        sums = {name: total * (layout.accumulate / replicas.divisor) for name, total in sums.items()}
        for name in self._learner.survey.moving:
            block.state.buffers[name].copy_(world.sum(block.state.buffers[name].sum(0)) / layout.replicas)
        shared = own._replace(
            loss=everywhere(world.sum(own.loss.sum()) / layout.replicas),
            weights={n: over_members(store_like)(sums[n][replicas.shards(n)], g) for n, g in own.weights.items()},
            readings={key: everywhere(world.max(amax.amax(0))) for key, amax in own.readings.items()},
        )
        # The norm is that of the whole model, with each shard counted once, so all replicas clip and skip alike.
        return self._update(block, shared, everywhere(torch.stack([*map(squared_norm, sums.values())]).sum().sqrt()))


class ReplicaEngine:
    """Every rank is given the whole batch. A step is one call: as many updates as the layout has iterations."""

    def __init__(
        self,
        learner: Learner,
        start: Callable[[int], State],
        hyperparameters: Hyperparameters,
        seeds: StepSeeds,
        replicas: LocalReplicas,
        compile: bool = False,
    ) -> None:
        """`start(r)` gives replica r's first state."""
        self._stack = _Stack(learner, start, hyperparameters, seeds, replicas, compile)
        self._learner, self._replicas, self._iterations = learner, replicas, replicas.layout.iterations

    def _updates(self, batch: Batch, step: int) -> Iterator[tuple[Batch, int]]:
        inputs, targets = (self._replicas.deal(t[0]).transpose(1, 2).flatten(2, 3) for t in batch[:2])
        for index in range(self._iterations):
            yield (
                Batch(inputs[index], targets[index], BatchShard(inputs.shape[2])),
                (step - 1) * self._iterations + index + 1,
            )

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        replicas, losses = self._replicas, []
        for part, update in self._updates(batch, step):
            rows = self._stack.step(part, update, observe and update % self._iterations == 0)
            losses.append(self._stack.losses)
        if not observe:
            return {}
        seen = loss_metrics(self._all(replicas.returned(torch.stack(losses)[:, None]).T))
        for key, values in rows.items():
            kind, _, name = key.partition("/")
            if kind == "output":
                seen |= {f"output/{replicas.own.start + k}.{name}": output for k, output in enumerate(values)}
            elif kind == "gradient":
                seen[key] = replicas.by_group(name, self._all(values))
            elif key != "train/loss":
                seen[key] = self._all(values).float().mean()
        return one_member(seen)

    def _all(self, rows: Tensor) -> Tensor:
        return self._replicas.world.concatenate(rows)

    def predictor(self) -> Predict:
        """The mean output over the combinations of shards that the replicas hold."""
        layout, learner = self._replicas.layout, self._learner
        holdings = [tuple(shards_of(layout, name)[r] for name in layout.weights) for r in range(layout.replicas)]
        distinct = [holdings.index(holding) for holding in dict.fromkeys(holdings)]
        state = self._stack.rows._replace(moments={})
        state = tree_map(
            lambda rows: torch.stack([self._all(rows)[r] for r in distinct]) if distinct[1:] else rows[:1], state
        )
        return lambda inputs: over_members(learner.predict, in_dims=(0, None))(state, inputs).mean(0, keepdim=True)

    def diverged_at(self) -> Tensor:
        return (self._stack.diverged_at()[:1] + self._iterations - 1) // self._iterations

    def find_nonfinite(self, member: int, batch: Batch, step: int) -> str | None:
        part, update = list(self._updates(batch, step))[(int(self._stack.diverged_at()[0]) - 1) % self._iterations]
        causes = {
            self._replicas.own.start + k: self._stack.find_nonfinite(k, part, update)
            for k in range(self._replicas.count)
        }
        return next((f"on replica {replica}, {cause}" for replica, cause in causes.items() if cause), None)

    def weights(self) -> dict[str, Tensor]:
        rows = {name: self._all(own) for name, own in self._stack.weights().items()}
        weights = {
            name: self._replicas.by_group(self._learner.survey.aliases[name], each) for name, each in rows.items()
        }
        if self._replicas.layout.read_back == "replica":
            weights |= {BY_REPLICA + name: each for name, each in rows.items()}
        return one_member(weights)

    def state(self) -> dict[str, Tensor]:
        return one_member({name: self._all(rows) for name, rows in self._stack.state().items()})

    def load(self, state: dict[str, Tensor]) -> None:
        self._stack.load({name: rows[0, self._replicas.own] for name, rows in state.items()})
