"""Many members at once: one member's step, vmapped."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lockstep.core.batch import Batch, BatchShard, Inputs
from lockstep.core.errors import UserError
from lockstep.core.trees import Tree, leaves, select, tree_map
from lockstep.engines.compiling import compiled
from lockstep.engines.data_parallel import BufferAverage, all_reduce
from lockstep.engines.engine import Engine, Predict, concatenate, one_member
from lockstep.engines.functional import FunctionalModel, Hyperparameters, InitialState, State, commit
from lockstep.engines.observers import first_nonfinite, health, health_is_due
from lockstep.engines.stack import narrow
from lockstep.engines.stack.noise import Generators, as_global, drawing_by_member
from lockstep.engines.stack.tracing import Replay, Trace
from lockstep.engines.stack.vmapping import CannotVmap, over_members
from lockstep.engines.step import Gradients, MicroBatch, Observed, accumulate, bound_gradients, times, update
from lockstep.modules.noise import StepSeeds
from lockstep.modules.tensors import preserved
from lockstep.optim.scheduled import ScheduledOptimizer
from lockstep.precision.context import QuantizerInputs


def func_grad(model: FunctionalModel, state: State, noisy: bool, part: MicroBatch) -> Gradients:
    """Differentiate with `torch.func.grad`, which vmap can take. With `noisy`, each member has its own generator."""
    reached: set[str] = set()  # `torch.func.grad` gives zeros for the others, on which an optimizer would act
    recorded: list[dict[str, Tensor]] = []  # to which the backward pass adds, after the loss has returned
    operands = part.operands
    reads = operands.probe.shape[-1] > 0

    def note(name: str, grad: Tensor | None) -> None:
        if grad is not None:
            reached.add(name)

    def scaled_loss(varied: tuple[Any, ...], buffers: dict[str, Tensor]) -> tuple[Tensor, Any]:
        weights, sinks = varied[:2]
        probe = varied[2] if reads else operands.probe
        for name, leaf in (weights | {name: sink.step for name, sink in sinks.items()}).items():
            leaf.register_hook(partial(note, name))
        own = state._replace(weights=weights, buffers=buffers)
        with drawing_by_member() if noisy else nullcontext():
            outputs, buffers = model.outputs(own, operands._replace(sinks=sinks, probe=probe), part.inputs)
            total, count, numbers = model.settings.task.loss(outputs, part.targets)
        count = count if isinstance(count, Tensor) else torch.full_like(total, count)
        recorded.append(model.network.activations())
        return times(total, part.factor), (total, count, numbers, buffers)

    unpacked = {name: weight for name, weight in state.weights.items() if isinstance(weight, Tensor)}
    varied = (unpacked, operands.sinks, operands.probe)[: 2 + reads]
    # BatchNorm writes into its buffers, and a frozen member's must stay as they were.
    copies = tree_map(torch.clone, state.buffers)
    found, (loss, count, numbers, buffers) = torch.func.grad(scaled_loss, has_aux=True)(varied, copies)
    if buffers:
        commit(state.buffers, buffers, state.alive & loss.isfinite())
    grads = {name: grad for name, grad in (found[0] | found[1]).items() if name in reached}
    activations = {name: values.clone() for name, values in recorded[0].items()}
    return Gradients(grads, Observed(loss, count, list(found[2:]), activations, numbers))


def member_gradients(
    model: FunctionalModel, noisy: bool, shard: BatchShard, state: State, *arguments: Any
) -> Gradients:
    """`accumulate` for one member under vmap."""
    return accumulate(model, partial(func_grad, model, state, noisy), shard, state, *arguments)


@dataclass(frozen=True)
class MemberBlock:
    members: slice
    state: State
    hyperparameters: Hyperparameters
    optimizers: list[ScheduledOptimizer]  # the members' own, where no rules stand in for them
    generators: Generators


class StackedEngine(Engine):
    """Members share nothing but code: whatever is computed for one cannot see another."""

    _draws_together = False

    def __init__(
        self,
        model: FunctionalModel,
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
        self._model = model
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
        return tree_map(lambda *values: self._laid_out(join(values).to(self._model.network.device)), *trees)

    def _laid_out(self, tensor: Tensor) -> Tensor:
        return narrow.members_last(tensor) if self._members_last else tensor

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        metrics = {}
        if observe and health_is_due(self._model, step):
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
        def of_member(state: State, *samples: Any) -> dict[str, Tensor]:
            def passes(operands: QuantizerInputs) -> Gradients:
                block.generators.rewind()
                spare = state._replace(buffers=tree_map(torch.clone, state.buffers))
                return self._gradients(shard, spare, *samples, operands)

            return health(self._model, state, passes)

        return self._over_members(of_member)(block.state, inputs, targets)

    def _step_block(self, block: MemberBlock, shard: BatchShard, inputs: Inputs, targets: Tensor) -> dict[str, Tensor]:
        state = block.state
        world = shard.world
        if world.size == 1 and not block.optimizers:
            return self._mapped(self._whole_step, shard, state, block.hyperparameters, inputs, targets)
        buffers = self._buffer_average(state, shard.own / shard.total) if world.size > 1 else None
        gradients = self._mapped(self._gradients, shard, state, inputs, targets)
        if buffers:  # under vmap, every rank reaches the same weights
            gradients = all_reduce(gradients, gradients.weights, buffers, world)
        return self._update(block, gradients)

    def _buffer_average(self, state: State, share: float) -> BufferAverage:
        """Of the buffers, without the frozen parameters and the model's caches."""
        own = self._model.network.model.named_buffers()
        return BufferAverage({name: state.buffers[name] for name, _ in own if name in state.buffers}.items, share)

    def _gradients(self, shard: BatchShard, state: State, *arguments: Any) -> Gradients:
        return member_gradients(self._model, self._noisy, shard, state, *arguments)

    def _whole_step(
        self, shard: BatchShard, state: State, numbers: Hyperparameters, *samples: Any
    ) -> dict[str, Tensor]:
        return update(self._model, state, numbers, self._gradients(shard, state, *samples))

    def _update(self, block: MemberBlock, *arguments: Any) -> dict[str, Tensor]:
        trees: tuple[Any, ...] = (block.state, block.hyperparameters, *arguments)
        if not block.optimizers:
            return over_members(partial(update, self._model))(*trees)
        rows = []
        for k, generator in enumerate(block.generators.on(self._model.network.device)):
            apply = partial(update, self._model, optimizer=block.optimizers[k])
            with as_global(generator):  # an optimizer may add noise
                rows.append(one_member(apply(*select(trees, k))))
        return concatenate(rows)

    def _mapped(self, function: Callable[..., Any], shard: BatchShard, state: State, *arguments: Any) -> Any:
        """Call `function` for each member of a block."""
        network = self._model.network
        members = len(state.alive)
        phase = network.context.clock.phase
        eager = self._over_members(partial(function, shard))
        if shard.total == self._compiled_size and not self._irregular:
            if (members, phase) not in self._compiled:
                self._compiled[members, phase] = self._compile(eager, (state, *arguments))
            return self._compiled[members, phase](state, *arguments)
        # An epoch's short last batch comes too seldom to win back its recording.
        # And a check of a recording would draw a step's random numbers twice.
        if self._may_replay and not self._noisy and all(shard.total >= samples for samples, _ in self._replays):
            if (shard.total, phase) not in self._replays:
                self._replays[shard.total, phase] = Replay(eager, network.model, self._model.settings.task)
            return self._replays[shard.total, phase](state, *arguments)
        return eager(state, *arguments)

    def _compile(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Trace:
        """Tracing flattens the transforms into one graph of plain operations, which the compiler takes whole."""
        with preserved(self._model.network.model):  # which would keep a fake tensor in a cache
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
        rows = [select(block.state, k).scored_weights(own) for k, own in enumerate(block.optimizers)]
        return block.state._replace(average=tree_map(lambda *weights: torch.stack(weights), *rows))

    def predictor(self) -> Predict:
        states = [self._scored(block)._replace(moments={}) for block in self._blocks]

        def predict(inputs: Inputs) -> Tensor:
            # Nothing is kept for a backward pass, so four times a step's samples fit in the same room.
            room = 4 * len(states[0].alive) * self._model.settings.micro_batch
            mapped = over_members(
                self._model.predict, in_dims=(0, None), chunk_size=max(1, room // len(leaves(inputs)[0]))
            )
            outputs = [mapped(tree_map(Tensor.contiguous, state), inputs) for state in states]
            return tree_map(lambda *blocks: torch.cat(blocks), *outputs)

        return predict

    def diverged_at(self) -> Tensor:
        alive = torch.cat([block.state.alive for block in self._blocks])
        if alive.is_cpu and alive.all():  # `Ensemble` asks in every step
            return torch.zeros_like(alive, dtype=torch.int64)
        return torch.cat([block.state.diverged_at() for block in self._blocks])

    def find_nonfinite(self, member: int, batch: Batch, step: int) -> str | None:
        block = self._block_of(member)
        state = tree_map(lambda t: t[member - block.members.start].contiguous().clone(), block.state)
        passes = partial(bound_gradients, self._model, batch.shard, self._model.bind(state), *batch.member(member))
        return first_nonfinite(self._model.network, state.weights, lambda use: use(passes()))

    def weights(self) -> dict[str, Tensor]:
        return concatenate([torch.vmap(self._model.export)(self._scored(block)) for block in self._blocks])

    def state(self) -> dict[str, Tensor]:
        state = concatenate([block.state.named() for block in self._blocks])
        # The counter keeps a member whose optimizer has no state in its place.
        own = [one_member(o.state() | {"steps": state["steps"][0]}) for block in self._blocks for o in block.optimizers]
        return concatenate(own) | state if own else state

    def load(self, state: dict[str, Tensor]) -> None:
        for block in self._blocks:
            block.state.restore(select(state, block.members))
            for member, optimizer in enumerate(block.optimizers, block.members.start):
                optimizer.load(select(state, member))
