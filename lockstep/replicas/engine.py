"""One model under a layout: a stack whose members are this rank's replicas, and share their gradients by group."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from lockstep.core.batch import Batch, BatchShard, Inputs
from lockstep.core.errors import UserError
from lockstep.core.serialization import serialize
from lockstep.core.trees import select, tree_map
from lockstep.core.world import World
from lockstep.engines.engine import BY_REPLICA, MODEL_STATE, Predict, concatenate, load_model_state, one_member
from lockstep.engines.functional import FunctionalModel, InitialState, commit
from lockstep.engines.observers import health
from lockstep.engines.stack.engine import MemberBlock, StackedEngine
from lockstep.engines.stack.vmapping import over_members
from lockstep.engines.step import Gradients, Observed, bound_gradients
from lockstep.modules.attributes import ExtraState
from lockstep.modules.noise import StepSeeds
from lockstep.modules.tensors import preserved
from lockstep.optim.rules import squared_norm
from lockstep.precision.storage import store_like, unpack, zero_gradient
from lockstep.replicas.layout import Layout, check_shapes, is_sharded, micro_batch, per_rank, shards_of, slices_of
from lockstep.tasks.task import reciprocal


class LocalReplicas:
    """Those of one rank, as a stack: hands out their data and their shards, and adds up what they return."""

    def __init__(self, layout: Layout, world: World) -> None:
        self.layout = layout
        self.world = world
        self.count = per_rank(layout, world.size)
        self.own = slice(world.rank * self.count, (world.rank + 1) * self.count)
        self.divisor = layout.replicas * layout.accumulate if layout.reduction == "mean" else 1

    def deal(self, batch: Tensor) -> Tensor:
        """Deal a call's samples to the replicas, as [iterations, micro-batches, local replicas, samples, ...]."""
        layout = self.layout
        cut = batch.unflatten(0, (layout.iterations, layout.accumulate, -1, micro_batch(layout, len(batch))))
        return cut[:, :, slices_of(layout)[self.own]]

    def shards(self, name: str) -> list[int]:
        return shards_of(self.layout, name)[self.own]

    def spread(self, name: str, weight: Tensor) -> Tensor:
        """Give each local replica its row of a weight. The backward pass then sums each group's gradients."""
        return weight[self.shards(name)] if is_sharded(self.layout, name) else weight.expand(self.count, *weight.shape)

    def group_sums(self, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        """Sum the local replicas' rows within each group, over all ranks, into [groups, ...]."""
        sums = []
        for name, each in rows.items():
            total = each.new_zeros(max(shards_of(self.layout, name)) + 1, *each.shape[1:])
            sums.append(total.index_add_(0, torch.tensor(self.shards(name), device=each.device), each))
        return dict(zip(rows, self.world.sum_all(sums), strict=True))

    def by_group(self, name: str, rows: Tensor) -> Tensor:
        """From a row for every replica of every rank, rebuild the tensor as the model holds it."""
        shards = shards_of(self.layout, name)
        return rows[[shards.index(g) for g in range(max(shards) + 1)]] if is_sharded(self.layout, name) else rows[0]

    def returned(self, outputs: Tensor) -> Tensor:
        """Pick from [iterations, micro-batches, ...] the outputs that the layout asks for, along one axis."""
        mode = self.layout.outputs
        if isinstance(mode, int):
            return outputs[mode - 1 :: mode].flatten(0, 1)
        every = outputs.flatten(0, 1)
        return every if mode == "all" else every[-1:] if mode == "final" else every.sum(0, keepdim=True)


def loss_metrics(returned: Tensor) -> dict[str, Tensor]:
    """Name the losses [replicas, iterations] of one call for the log."""
    metrics = {"train/loss": returned.mean()}
    for replica, own in enumerate(returned):
        metrics |= {f"replica/{replica}/loss{f'/{i}' if len(own) > 1 else ''}": loss for i, loss in enumerate(own)}
    return metrics


def as_one_replica(model: nn.Module, layout: Layout, replica: int) -> nn.Module:
    """Leave each sharded parameter of `model` with the shard of this replica."""
    check_shapes(layout, {name: weight.shape for name, weight in model.named_parameters()})
    for name, weight in model.named_parameters():
        if is_sharded(layout, name):
            weight.data = weight.data[shards_of(layout, name)[replica]].clone()
    return model


class ReplicaEngine(StackedEngine):
    """Every rank is given the whole batch. A step is one call: as many updates as the layout has iterations."""

    _draws_together = True  # replicas are one model, and take their dropout from the rank's global generator

    def __init__(
        self,
        model: FunctionalModel,
        start: Callable[[int], InitialState],
        seeds: StepSeeds,
        replicas: LocalReplicas,
        compile: bool,
        in_turn: Sequence[FunctionalModel],
    ) -> None:
        """`start(r)` gives replica r. Where vmap cannot take the model, each local replica has its own `in_turn`."""
        size = model.settings.micro_batch * replicas.layout.accumulate if compile else None
        rows = replicas.count
        first = replicas.own.start
        super().__init__(model, lambda k: start(first + k), [seeds] * rows, rows, noisy=False, compiled_size=size)
        self._replicas = replicas
        self._iterations = replicas.layout.iterations
        self._losses: list[Tensor] = []  # in each update of a step
        self._in_turn = in_turn
        self._first = in_turn[0] if in_turn else model
        self._extra_states = [ExtraState(own.network.model) for own in in_turn]

    def _updates(self, batch: Batch, step: int) -> Iterator[tuple[Batch, int]]:
        inputs, targets = tree_map(lambda t: self._replicas.deal(t).transpose(1, 2).flatten(2, 3), batch.member(0))
        for index in range(self._iterations):
            part = Batch(select(inputs, index), targets[index], BatchShard(targets.shape[2]))
            yield part, (step - 1) * self._iterations + index + 1

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        replicas = self._replicas
        self._losses.clear()
        for part, update in self._updates(batch, step):
            rows = super().step(part, update, observe and update % self._iterations == 0)
        if not observe:
            return {}
        metrics = loss_metrics(self._all(replicas.returned(torch.stack(self._losses)[:, None]).T))
        if self._model.settings.task.counts and replicas.layout.outputs == "final":
            metrics["train/loss"] = rows["train/loss"][0]  # in which each replica's weighs by its count
        for key, values in rows.items():
            kind, _, name = key.partition("/")
            if kind == "output":
                metrics |= {f"output/{replicas.own.start + k}.{name}": output for k, output in enumerate(values)}
            elif kind == "gradient":
                metrics[key] = replicas.by_group(name, self._all(values))
            elif key != "train/loss":
                metrics[key] = self._all(values).float().mean()
        return one_member(metrics)

    def _step_block(self, block: MemberBlock, shard: BatchShard, inputs: Inputs, targets: Tensor) -> dict[str, Tensor]:
        replicas = self._replicas
        world = self._replicas.world
        layout = self._replicas.layout
        buffers = self._buffer_average(block.state, 1 / layout.replicas)
        if self._in_turn:
            grads, own = self._gradients_in_turn(block, shard, inputs, targets)
        else:
            grads, own = self._mapped(self._gradients, shard, block.state, inputs, targets)
        self._losses.append(own.loss * reciprocal(own.counted))

        def everywhere(value: Tensor) -> Tensor:
            return value.expand(replicas.count, *value.shape)

        changes = buffers.changes()
        loss, count, *sums = world.sum_all([each.sum(0) for each in (own.loss, own.counted, *changes)])  # type: ignore[union-attr]
        buffers.apply(sums)
        readings = [everywhere(world.max(torch.cat(own.readings, 2).amax((0, 2), True)[0]))] if own.readings else []
        observed = Observed(
            everywhere(loss / layout.replicas),
            everywhere(count / layout.replicas),
            readings,
            own.activations,
            own.numbers,
        )
        # A replica's gradient is already the mean over its micro-batches.
        totals = replicas.group_sums({name: over_members(unpack)(grad) for name, grad in grads.items()})
        totals = {name: total * (layout.accumulate / replicas.divisor) for name, total in totals.items()}
        shared = {name: over_members(store_like)(totals[name][replicas.shards(name)], grads[name]) for name in grads}
        # The norm is that of the whole model, with each shard counted once, so all replicas clip and skip alike.
        norm = torch.stack([*map(squared_norm, totals.values())]).sum().sqrt()
        return self._update(block, Gradients(shared, observed), everywhere(norm))

    def _gradients_in_turn(self, block: MemberBlock, shard: BatchShard, inputs: Inputs, targets: Tensor) -> Gradients:
        """What vmap would give, from each replica's own live network."""
        rows = []
        for k, model in enumerate(self._in_turn):
            state = select(block.state, k)
            bound = model.bind(state)
            rows.append(bound_gradients(model, shard, bound, select(inputs, k), targets[k]))
            for name, buffer in bound.buffers.items():
                if name not in state.buffers or buffer.shape != state.buffers[name].shape:
                    raise UserError(
                        f"Replicas cannot share {name}, which the model creates or resizes. Drop the layout."
                    )
                commit(state.buffers[name], buffer.detach(), True)
        reached = set().union(*self._replicas.world.gather({name for row in rows for name in row.weights}))
        zeros = {name: zero_gradient(select(w, 0)) for name, w in block.state.weights.items() if name in reached}
        shapes = [{name: output.shape for name, output in row.observed.activations.items()} for row in rows]
        common = [name for name, shape in shapes[0].items() if all(own.get(name) == shape for own in shapes)]

        def uniform(row: Gradients) -> Gradients:
            loss, count, readings, activations, numbers = row.observed
            readings = [row.observed.amaxes()[:, None, :, None]] if readings else []
            activations = {name: activations[name] for name in common}
            observed = Observed(loss, torch.zeros_like(loss) + count, readings, activations, numbers)
            return Gradients(zeros | row.weights, observed)

        return tree_map(lambda *values: torch.stack(values), *map(uniform, rows))

    def _health(self, block: MemberBlock, shard: BatchShard, inputs: Inputs, targets: Tensor) -> dict[str, Tensor]:
        if not self._in_turn:
            return super()._health(block, shard, inputs, targets)
        rows = []
        for k, model in enumerate(self._in_turn):
            state = model.bind(select(block.state, k))
            passes = partial(bound_gradients, model, shard, state, select(inputs, k), targets[k])
            with preserved(model.network.model, parameters=True):
                rows.append(health(model, state, passes))
        return concatenate([one_member(row) for row in rows])

    def _all(self, rows: Tensor) -> Tensor:
        """All-gather a row for each local replica into a row for every replica."""
        return self._replicas.world.concatenate(rows)

    def predictor(self) -> Predict:
        """Predict with the mean output over the distinct combinations of shards that the replicas hold."""
        layout = self._replicas.layout
        model = self._first
        holdings = [tuple(shards_of(layout, name)[r] for name in layout.weights) for r in range(layout.replicas)]
        distinct = [holdings.index(holding) for holding in dict.fromkeys(holdings)]
        state = tree_map(
            lambda rows: torch.stack([self._all(rows)[r] for r in distinct]) if distinct[1:] else rows[:1],
            self._scored(self._blocks[0])._replace(moments={}),
        )

        def predict(inputs: Inputs) -> Tensor:
            if not self._in_turn:
                return over_members(model.predict, in_dims=(0, None))(state, inputs).mean(0, keepdim=True)
            return torch.stack([model.predict(select(state, k), inputs) for k in range(len(distinct))]).mean(0, True)

        return predict

    def diverged_at(self) -> Tensor:
        return (super().diverged_at()[:1] + self._iterations - 1) // self._iterations

    def find_nonfinite(self, member: int, batch: Batch, step: int) -> str | None:
        part, update = list(self._updates(batch, step))[(int(super().diverged_at()[0]) - 1) % self._iterations]
        own = self._replicas.own
        find = super().find_nonfinite
        causes = {own.start + k: find(k, part, update) for k in range(self._replicas.count)}
        return next((f"on replica {replica}, {cause}" for replica, cause in causes.items() if cause), None)

    def weights(self) -> dict[str, Tensor]:
        rows = {name: self._all(own) for name, own in super().weights().items()}
        aliases = self._first.aliases
        weights = {name: self._replicas.by_group(aliases[name], each) for name, each in rows.items()}
        if self._replicas.layout.read_back == "replica":
            weights |= {BY_REPLICA + name: each for name, each in rows.items()}
        return one_member(self._first.extra_entries() | weights)

    def state(self) -> dict[str, Tensor]:
        extra = [one_member({MODEL_STATE: serialize(own.read())}) for own in self._extra_states]
        state = {name: rows.cpu() for name, rows in (super().state() | concatenate(extra)).items()}
        return one_member(concatenate(self._replicas.world.gather(state)))

    def load(self, state: dict[str, Tensor]) -> None:
        own = select(state, (0, self._replicas.own))
        super().load(own)
        for k, model in enumerate(self._in_turn):
            load_model_state(model.network.model, select(own, k), model.network.device)
