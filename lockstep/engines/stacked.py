"""Many members on one device: one member's step, vmapped."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lockstep.batch import Batch
from lockstep.engines import narrow
from lockstep.engines.compiling import compiled
from lockstep.engines.derivatives import Functional
from lockstep.engines.diagnosis import first_fault, health
from lockstep.engines.learner import Learner
from lockstep.engines.memory import block_size
from lockstep.engines.seeding import StepSeeds
from lockstep.engines.state import State, restore
from lockstep.engines.update import update
from lockstep.errors import UserError
from lockstep.optim.optimizer import Knobs
from lockstep.trees import Tree, named_leaves, tree_map


@dataclass(frozen=True)
class _Block:
    members: slice
    state: State
    knobs: Knobs


class StackedEngine:
    """Members share nothing but code: whatever is computed for one cannot see another."""

    def __init__(
        self,
        learner: Learner,
        start: Callable[[int], State],
        knobs: Sequence[Knobs],
        seed: int,
        batch_size: int,
        compile: bool = False,
    ) -> None:
        """`start(k)` gives member k's first state. Only batches of `batch_size` run compiled."""
        self._learner, self._differentiate = learner, Functional(learner)
        self._seeds = StepSeeds(seed, learner.device)
        self._compiled_size = batch_size if compile else None
        self._compiled_steps: dict[int, Callable[..., dict[str, Tensor]]] = {}
        self._narrow = compile and narrow.is_narrow(learner)
        self._last_batch: tuple[Batch, list[Batch]] | None = None
        self._checked = False
        size = block_size(learner, start(0), len(knobs), in_cache=self._narrow)
        self._blocks = []
        for first in range(0, len(knobs), size):
            members = slice(first, min(first + size, len(knobs)))
            states = [start(member) for member in range(members.start, members.stop)]
            self._blocks.append(_Block(members, self._stack(states), self._stack(knobs[members])))
        learner.network.train()

    def _stack(self, trees: Sequence[Tree]) -> Tree:
        return tree_map(lambda *leaves: self._laid_out(torch.stack(leaves).to(self._learner.device)), *trees)

    def _laid_out(self, tensor: Tensor) -> Tensor:
        return narrow.members_last(tensor) if self._narrow else tensor

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        parts = list(zip(self._blocks, self._parts(batch), strict=True))
        if not self._checked:
            self._check_vmap(*parts[0])
        seen = {}
        if observe and self._learner.network.layers:
            self._seeds.enter(step)
            look = _vmap(partial(health, self._learner, self._differentiate))
            seen = _joined([look(block.state, *part) for block, part in parts])
        self._seeds.enter(step)
        results = [self._step_for(block, part)(block.state, block.knobs, *part) for block, part in parts]
        return _joined(results) | seen if observe else {}

    def _parts(self, batch: Batch) -> list[Batch]:
        """Each block's share of a batch. Full-batch training brings the same batch every step."""
        if self._last_batch is None or self._last_batch[0] is not batch:
            self._last_batch = batch, [tree_map(self._laid_out, batch.of(block.members)) for block in self._blocks]
        return self._last_batch[1]

    def _member_step(self, state: State, knobs: Knobs, inputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        gradients = self._learner.gradients(state, inputs, targets, self._differentiate)
        return update(self._learner, state, knobs, gradients)

    def _step_for(self, block: _Block, part: Batch) -> Callable[..., dict[str, Tensor]]:
        if part.size != self._compiled_size:
            return _vmap(self._member_step)
        members = len(part.inputs)
        if members not in self._compiled_steps:
            from torch.fx.experimental.proxy_tensor import make_fx

            # Tracing flattens the transforms into one graph of plain operations, which the compiler takes whole.
            trace = make_fx(_vmap(self._member_step), tracing_mode="fake", _allow_non_fake_inputs=True)
            graph = trace(block.state, block.knobs, *part)
            if self._narrow:
                narrow.keep_members_last(graph)
            self._compiled_steps[members] = compiled(graph)
        return self._compiled_steps[members]

    def _check_vmap(self, block: _Block, part: Batch) -> None:
        """Step a copy of one member, so that a model that vmap cannot take is told as the user's to fix."""
        state, knobs, one = (tree_map(lambda t: t[:1].clone(), tree) for tree in (block.state, block.knobs, part))
        try:
            _vmap(self._member_step)(state, knobs, *one)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise UserError(
                f"vmap cannot take this model{_place(error)}\n  {str(error).splitlines()[0]}\n"
                "Rewrite that operation, or train one model at a time: ensemble.size=1 launcher=local."
            ) from error
        self._checked = True

    def predict(self, inputs: Tensor) -> Tensor:
        # Nothing is kept for a backward pass, so four times a step's samples fit in the same room.
        chunk = max(1, 4 * len(self._blocks[0].state.alive) * self._learner.micro_batch // len(inputs))
        predict = _vmap(self._learner.predict, in_dims=(0, None), chunk_size=chunk)
        self._learner.network.eval()
        outputs = torch.cat([predict(tree_map(Tensor.contiguous, block.state), inputs) for block in self._blocks])
        self._learner.network.train()
        return outputs

    def diverged_at(self) -> Tensor:
        return torch.cat([block.state.diverged_at() for block in self._blocks])

    def blame(self, member: int, batch: Batch, step: int) -> str:
        block = next(block for block in self._blocks if member < block.members.stop)
        state = tree_map(lambda t: t[member - block.members.start].contiguous().clone(), block.state)
        inputs, targets = batch.of(slice(member, member + 1))
        return first_fault(self._learner, state, inputs[0], targets[0])

    def weights(self) -> dict[str, Tensor]:
        return _joined([torch.vmap(self._learner.export)(block.state) for block in self._blocks])

    def state(self) -> dict[str, Tensor]:
        return _joined([named_leaves(block.state) for block in self._blocks])

    def load(self, state: dict[str, Tensor]) -> None:
        for block in self._blocks:
            restore(block.state, state, block.members)


def _vmap(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    def over_members(*args: Any) -> Any:
        with sdpa_kernel(SDPBackend.MATH):  # vmap would run fused attention member by member
            return torch.vmap(function, randomness="different", **options)(*args)

    return over_members


def _joined(blocks: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}


def _place(error: Exception) -> str:
    """The innermost line of the model's own code on the way to an error."""
    libraries = (Path(torch.__file__).parent, Path(__file__).parents[1])
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not any(Path(frame.filename).is_relative_to(library) for library in libraries):
            return f", at {frame.filename}:{frame.lineno}: {frame.line}"
    return ":"
