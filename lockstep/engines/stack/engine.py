"""Many members at once: one member's step, vmapped."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lockstep.core.batch import Batch, BatchShard, Inputs
from lockstep.core.errors import UserError
from lockstep.core.trees import Tree, leaves, named_leaves, select, tree_map
from lockstep.engines.all_reduce import BufferAverage, all_reduce_gradients
from lockstep.engines.compiling import compiled
from lockstep.engines.derivatives import functional, health_of, nonfinite_in
from lockstep.engines.engine import Predict, concatenate, one_member
from lockstep.engines.learner import Gradients, Learner
from lockstep.engines.seeding import StepSeeds
from lockstep.engines.stack import narrow
from lockstep.engines.stack.noise import Generators, as_global
from lockstep.engines.stack.replay import Replay
from lockstep.engines.stack.tracing import Trace
from lockstep.engines.stack.vmapping import CannotVmap, over_members
from lockstep.engines.state import InitialState, State, restore, scored_weights
from lockstep.engines.update import Hyperparameters, update
from lockstep.modules.tensors import preserved
from lockstep.optim.scheduled import ScheduledOptimizer


@dataclass(frozen=True)
class MemberBlock:
    members: slice
    state: State
    hyperparameters: Hyperparameters
    optimizers: list[ScheduledOptimizer]  # the members' own, where no rules stand in for them
    generators: Generators


class StackedEngine:
    """Members share nothing but code: whatever is computed for one cannot see another."""

    _draws_together = False

    def __init__(
        self,
        learner: Learner,
        start: Callable[[int], InitialState],
        seeds: Sequence[StepSeeds],
        block_size: int,
        noisy: bool,
        compiled_size: int | None = None,
        members_last: bool = False,
        replays: bool = False,
    ) -> None:
        """There is a member for each of `seeds`. A model that is not known to be `noisy` is watched for a first draw.

        Updates of `compiled_size` samples run compiled, and with `members_last` by the path of `narrow`. With
        `replays`, the others repeat the operations of a recorded one, if that is safe.
        """
        self._learner = learner
        self._noisy = noisy
        self._seeds = seeds[0]
        self._compiled_size = compiled_size
        self._compiled: dict[tuple[int, int], Callable[..., Any]] = {}  # by the number of members, and the phase
        self._may_replay = replays
        self._replays: dict[tuple[int, int], Replay] = {}  # by the number of samples, and the phase
        self._irregular = False  # whether the current batch is
        self._members_last = members_last
        self._last_batch: tuple[Batch, list[tuple[Inputs, Tensor]]] | None = None
        self._blocks = []
        for first in range(0, len(seeds), block_size):
            rows = slice(first, min(first + block_size, len(seeds)))
            own = [start(member) for member in range(rows.start, rows.stop)]
            state = self._stack(torch.stack, [member.state for member in own])
            numbers = self._stack(partial(torch.tensor, dtype=torch.float32), [m.hyperparameters for m in own])
            optimizers = [member.optimizer for member in own if member.optimizer]
            self._blocks.append(MemberBlock(rows, state, numbers, optimizers, Generators(seeds[rows], members_last)))

    def _stack(self, join: Callable[[Any], Tensor], trees: Sequence[Tree]) -> Any:
        return tree_map(lambda *values: self._laid_out(join(values).to(self._learner.network.device)), *trees)

    def _laid_out(self, tensor: Tensor) -> Tensor:
        return narrow.members_last(tensor) if self._members_last else tensor

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        metrics = {}
        if observe and self._learner.network.layers and self._learner.settings.health_is_due(step):
            metrics = concatenate(self._each_block(self._health, batch, step))
        self._irregular = batch.irregular
        results = self._each_block(self._step_block, batch, step)
        return concatenate(results) | metrics if observe else {}

    def _each_block(self, function: Callable[..., Any], batch: Batch, step: int) -> list[dict[str, Tensor]]:
        self._seeds.enter(step)
        results = []
        for block, part in zip(self._blocks, self._parts(batch), strict=True):
            with block.generators.in_step(step):
                results.append(self._with_any_noise(partial(function, block, batch.shard, *part)))
        return results

    def _with_any_noise(self, passes: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Drawing by member slows every operation, so it starts with the pass in which vmap first refuses a draw."""
        try:
            return passes()
        except CannotVmap as obstacle:
            raise UserError(
                f"The model has begun to draw random numbers, and {obstacle}. Let it draw from the first step on, "
                "so that the members take turns."
            ) from obstacle
        except RuntimeError as error:
            if self._noisy or "randomness error mode" not in str(error):
                raise
        self._noisy = True
        self._compiled.clear()
        return self._with_any_noise(passes)

    def _differentiate(self, *arguments: Any) -> Gradients:
        return functional(self._learner, *arguments, noisy=self._noisy)  # type: ignore[misc]

    def _over_members(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return over_members(function, "different" if self._noisy or self._draws_together else "error")

    def set_hyperparameters(self, member: int, groups: Sequence[Mapping[str, float]]) -> None:
        """Change those of a member's parameter groups, in place, where a compiled step reads them too."""
        block = self._block_of(member)
        for number, group in enumerate(groups):
            for name, value in group.items():
                block.hyperparameters[str(number)][name][member - block.members.start] = value

    def _block_of(self, member: int) -> MemberBlock:
        return next(block for block in self._blocks if member < block.members.stop)

    def _parts(self, batch: Batch) -> list[tuple[Inputs, Tensor]]:
        """Cut a batch into each block's rows. They are kept, since full-batch training repeats its batch."""
        if self._last_batch is None or self._last_batch[0] is not batch:
            rows = [(block.members.start, block.members.stop) for block in self._blocks]
            if all(len(tensor) == 1 for tensor in leaves(batch[:2])):  # blocks of one size can share one copy
                rows = [(0, stop - start) for start, stop in rows]
            parts = {each: tree_map(self._laid_out, batch.of(slice(*each))) for each in set(rows)}
            self._last_batch = batch, [parts[each] for each in rows]
        return self._last_batch[1]

    def _health(self, block: MemberBlock, shard: BatchShard, inputs: Inputs, targets: Tensor) -> dict[str, Tensor]:
        health = self._over_members(partial(health_of, self._learner, self._differentiate, shard))
        return health(block.state, inputs, targets)

    def _step_block(self, block: MemberBlock, shard: BatchShard, inputs: Inputs, targets: Tensor) -> dict[str, Tensor]:
        state = block.state
        world = shard.world
        if world.size == 1 and not block.optimizers:
            return self._mapped(self._whole_step, shard, state, block.hyperparameters, inputs, targets)
        buffers = BufferAverage(self._running(state) if world.size > 1 else {})
        gradients = self._mapped(self._gradients, shard, state, inputs, targets)
        if world.size > 1:
            changes = buffers.changes(state.buffers, shard.own / shard.total)
            grads, observed = gradients
            # Under vmap, every rank reaches the same weights.
            grads, observed, sums = all_reduce_gradients(grads, observed, grads, changes, world)
            buffers.apply(state.buffers, sums)
            gradients = Gradients(grads, observed)
        return self._update(block, gradients)

    def _running(self, state: State) -> dict[str, Tensor]:
        """The buffers, without the frozen parameters and the model's caches."""
        own = self._learner.network.model.named_buffers()
        return {name: state.buffers[name] for name, _ in own if name in state.buffers}

    def _gradients(self, shard: BatchShard, state: State, inputs: Inputs, targets: Tensor) -> Gradients:
        return self._learner.gradients(self._differentiate, shard, state, inputs, targets)

    def _whole_step(
        self, shard: BatchShard, state: State, numbers: Hyperparameters, *samples: Any
    ) -> dict[str, Tensor]:
        return update(self._learner, state, numbers, self._gradients(shard, state, *samples))

    def _update(self, block: MemberBlock, *arguments: Any) -> dict[str, Tensor]:
        trees: tuple[Any, ...] = (block.state, block.hyperparameters, *arguments)
        if not block.optimizers:
            return over_members(partial(update, self._learner))(*trees)
        rows = []
        for k, generator in enumerate(block.generators.on(self._learner.network.device)):
            apply = partial(update, self._learner, optimizer=block.optimizers[k])
            with as_global(generator):  # an optimizer may add noise
                rows.append(one_member(apply(*select(trees, k))))
        return concatenate(rows)

    def _mapped(self, function: Callable[..., Any], shard: BatchShard, state: State, *arguments: Any) -> Any:
        """Call `function` for each member of a block."""
        network = self._learner.network
        members = len(state.alive)
        phase = network.tape.clock.phase
        eager = self._over_members(partial(function, shard))
        if shard.total == self._compiled_size and not self._irregular:
            if (members, phase) not in self._compiled:
                self._compiled[members, phase] = self._compile(eager, (state, *arguments))
            return self._compiled[members, phase](state, *arguments)
        # An epoch's short last batch comes too seldom to win back its recording.
        # And a check of a recording would draw a step's random numbers twice.
        if self._may_replay and not self._noisy and all(shard.total >= samples for samples, _ in self._replays):
            if (shard.total, phase) not in self._replays:
                self._replays[shard.total, phase] = Replay(eager, network.model, self._learner.settings.task)
            return self._replays[shard.total, phase](state, *arguments)
        return eager(state, *arguments)

    def _compile(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Trace:
        """Tracing flattens the transforms into one graph of plain operations, which the compiler takes whole."""
        with preserved(self._learner.network.model):  # which would keep a fake tensor in a cache
            trace = Trace(function, arguments, "fake")
        options = {}
        if self._members_last:
            narrow.keep_members_last(trace.graph)
            options = narrow.COMPILER_OPTIONS
        trace.run = compiled(trace.graph, **options)
        return trace

    def _scored(self, block: MemberBlock) -> State:
        if not block.optimizers:
            return block.state
        rows = [scored_weights(select(block.state, k), own) for k, own in enumerate(block.optimizers)]
        return block.state._replace(average=tree_map(lambda *weights: torch.stack(weights), *rows))

    def predictor(self) -> Predict:
        states = [self._scored(block)._replace(moments={}) for block in self._blocks]

        def predict(inputs: Inputs) -> Tensor:
            # Nothing is kept for a backward pass, so four times a step's samples fit in the same room.
            room = 4 * len(states[0].alive) * self._learner.settings.micro_batch
            mapped = over_members(
                self._learner.predict, in_dims=(0, None), chunk_size=max(1, room // len(leaves(inputs)[0]))
            )
            return torch.cat([mapped(tree_map(Tensor.contiguous, state), inputs) for state in states])

        return predict

    def diverged_at(self) -> Tensor:
        alive = torch.cat([block.state.alive for block in self._blocks])
        if alive.is_cpu and alive.all():  # `Ensemble` asks in every step
            return torch.zeros_like(alive, dtype=self._blocks[0].state.steps.dtype)
        return torch.cat([block.state.diverged_at() for block in self._blocks])

    def find_nonfinite(self, member: int, batch: Batch, step: int) -> str | None:
        block = self._block_of(member)
        state = tree_map(lambda t: t[member - block.members.start].contiguous().clone(), block.state)
        return nonfinite_in(self._learner, batch.shard, state, *batch.member(member))

    def weights(self) -> dict[str, Tensor]:
        return concatenate([torch.vmap(self._learner.export)(self._scored(block)) for block in self._blocks])

    def state(self) -> dict[str, Tensor]:
        state = concatenate([named_leaves(block.state) for block in self._blocks])
        # The counter keeps a member whose optimizer has no state in its place.
        own = [one_member(o.state() | {"steps": state["steps"][0]}) for block in self._blocks for o in block.optimizers]
        return concatenate(own) | state if own else state

    def load(self, state: dict[str, Tensor]) -> None:
        for block in self._blocks:
            restore(block.state, state, block.members)
            for member, optimizer in enumerate(block.optimizers, block.members.start):
                optimizer.load(select(state, member))
