"""Many members, all on every rank: one member's step, vmapped."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from lockstep.core.batch import Batch, BatchShard
from lockstep.core.trees import Tree, named_leaves, tree_map
from lockstep.engines import narrow
from lockstep.engines.all_reduce import exchange
from lockstep.engines.compiling import compiled
from lockstep.engines.derivatives import Functional
from lockstep.engines.diagnosis import first_fault, health
from lockstep.engines.engine import Predict, one_member
from lockstep.engines.learner import Gradients, Learner
from lockstep.engines.memory import block_size
from lockstep.engines.seeding import StepSeeds
from lockstep.engines.stacking import over_members, vmap_errors
from lockstep.engines.state import State, restore
from lockstep.engines.update import update
from lockstep.optim.optimizer import Hyperparameters


@dataclass(frozen=True)
class Block:
    members: slice
    state: State
    hyperparameters: Hyperparameters


class StackedEngine:
    """Members share nothing but code: whatever is computed for one cannot see another."""

    def __init__(
        self,
        learner: Learner,
        start: Callable[[int], State],
        hyperparameters: Sequence[Hyperparameters],
        seeds: StepSeeds,
        compiled_size: int | None = None,
        one_block: bool = False,
    ) -> None:
        """`start(k)` gives member k's first state. Updates of `compiled_size` samples run compiled."""
        self._learner, self._differentiate, self._seeds = learner, Functional(learner), seeds
        self._compiled_size = compiled_size
        self._compiled: dict[int, Callable[..., Any]] = {}
        self._narrow = compiled_size is not None and narrow.is_narrow(learner)
        self._last_batch: tuple[Batch, list[tuple[Tensor, ...]]] | None = None
        self._checked = False
        size = (
            len(hyperparameters)
            if one_block
            else block_size(learner, start(0), len(hyperparameters), in_cache=self._narrow)
        )
        self._blocks = []
        for first in range(0, len(hyperparameters), size):
            members = slice(first, min(first + size, len(hyperparameters)))
            states = [start(member) for member in range(members.start, members.stop)]
            self._blocks.append(Block(members, self._stack(states), self._stack(hyperparameters[members])))
        learner.network.train()

    def _stack(self, trees: Sequence[Tree]) -> Tree:
        return tree_map(lambda *leaves: self._laid_out(torch.stack(leaves).to(self._learner.device)), *trees)

    def _laid_out(self, tensor: Tensor) -> Tensor:
        return narrow.members_last(tensor) if self._narrow else tensor

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        parts = list(zip(self._blocks, self._parts(batch), strict=True))
        if not self._checked:  # on a copy of one member
            state = tree_map(lambda t: t[:1].clone(), self._blocks[0].state)
            with vmap_errors():
                over_members(partial(self._gradients, batch.share))(state, *batch.of(slice(0, 1)))
            self._checked = True
        seen = {}
        if observe and self._learner.network.layers:
            self._seeds.enter(step)
            look = over_members(partial(health, self._learner, self._differentiate, batch.share))
            seen = _joined([look(block.state, *part) for block, part in parts])
        self._seeds.enter(step)
        results = [self._step_block(block, batch.share, *part) for block, part in parts]
        return _joined(results) | seen if observe else {}

    def _parts(self, batch: Batch) -> list[tuple[Tensor, ...]]:
        """Each block's rows of a batch. Full-batch training brings the same batch every step."""
        if self._last_batch is None or self._last_batch[0] is not batch:
            self._last_batch = batch, [tuple(map(self._laid_out, batch.of(block.members))) for block in self._blocks]
        return self._last_batch[1]

    def _step_block(self, block: Block, share: BatchShard, inputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        if share.world.size == 1 and not self._learner.optimizer.foreign:
            return self._mapped(self._whole_step, share, block.state, block.hyperparameters, inputs, targets)
        gradients = self._mapped(self._gradients, share, block.state, inputs, targets)
        return self._update(block, exchange(self._learner, block.state, gradients, share))

    def _gradients(self, share: BatchShard, state: State, inputs: Tensor, targets: Tensor) -> Gradients:
        return self._learner.gradients(state, inputs, targets, share, self._differentiate)

    def _whole_step(
        self, share: BatchShard, state: State, hyperparameters: Hyperparameters, *samples: Tensor
    ) -> dict[str, Tensor]:
        return update(self._learner, state, hyperparameters, self._gradients(share, state, *samples))

    def _update(self, block: Block, *arguments: Any) -> dict[str, Tensor]:
        trees: tuple[Any, ...] = (block.state, block.hyperparameters, *arguments)
        if not self._learner.optimizer.foreign:
            return over_members(partial(update, self._learner))(*trees)
        members = ([tree_map(itemgetter(k), tree) for tree in trees] for k in range(len(block.state.alive)))
        return _joined([one_member(partial(update, self._learner, peek=True)(*own)) for own in members])

    def _mapped(self, function: Callable[..., Any], share: BatchShard, state: State, *arguments: Any) -> Any:
        """Call `function` for each member of a block."""
        eager, members = over_members(partial(function, share)), len(state.alive)
        if share.total != self._compiled_size:
            return eager(state, *arguments)
        if members not in self._compiled:
            from torch.fx.experimental.proxy_tensor import make_fx

            # Tracing flattens the transforms into one graph of plain operations, which the compiler takes whole.
            graph = make_fx(eager, tracing_mode="fake", _allow_non_fake_inputs=True)(state, *arguments)
            if self._narrow:
                narrow.keep_members_last(graph)
            self._compiled[members] = compiled(graph)
        return self._compiled[members](state, *arguments)

    def predictor(self) -> Predict:
        def predict(inputs: Tensor) -> Tensor:
            # Nothing is kept for a backward pass, so four times a step's samples fit in the same room.
            chunk = max(1, 4 * len(self._blocks[0].state.alive) * self._learner.micro_batch // len(inputs))
            mapped = over_members(self._learner.predict, in_dims=(0, None), chunk_size=chunk)
            return torch.cat([mapped(tree_map(Tensor.contiguous, block.state), inputs) for block in self._blocks])

        return predict

    def diverged_at(self) -> Tensor:
        return torch.cat([block.state.diverged_at() for block in self._blocks])

    def find_nonfinite(self, member: int, batch: Batch, step: int) -> str | None:
        block = next(block for block in self._blocks if member < block.members.stop)
        state = tree_map(lambda t: t[member - block.members.start].contiguous().clone(), block.state)
        inputs, targets = batch.of(slice(member, member + 1))
        return first_fault(self._learner, batch.share, state, inputs[0], targets[0])

    def weights(self) -> dict[str, Tensor]:
        return _joined([torch.vmap(self._learner.export)(block.state) for block in self._blocks])

    def state(self) -> dict[str, Tensor]:
        return _joined([named_leaves(block.state) for block in self._blocks])

    def load(self, state: dict[str, Tensor]) -> None:
        for block in self._blocks:
            restore(block.state, state, block.members)


def _joined(blocks: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}
