"""One model whose weights, gradients and moments are divided among the ranks.

FSDP2 or DeepSpeed moves the data. The update stays ours, on each rank's flat piece of each tensor, with norms and
amaxes taken over all pieces. So LAMB, clipping, the loss scale and the checkpoint are those of a single process.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from lockstep.core.batch import Batch
from lockstep.core.trees import named_leaves, tree_map
from lockstep.core.world import World
from lockstep.engines.all_reduce import exchange
from lockstep.engines.compiling import compiled
from lockstep.engines.derivatives import Live, bind
from lockstep.engines.diagnosis import first_fault, health
from lockstep.engines.engine import Predict, one_member
from lockstep.engines.learner import Learner, Leaves, Pass
from lockstep.engines.seeding import StepSeeds
from lockstep.engines.state import State, restore
from lockstep.engines.update import update
from lockstep.modules.info import named_tensors
from lockstep.optim.optimizer import Hyperparameters
from lockstep.precision.linear import Operands
from lockstep.precision.storage import Packed, Stored, unpack


class Shards(Protocol):
    """A network as a library has divided it."""

    shard_group: World  # the ranks that each hold a piece of a tensor
    pieces: dict[str, Tensor]  # this rank's run of each flattened weight: the library's own fp32 memory
    starts: dict[str, int]  # where in the flattened weight it begins

    def forward(self, inputs: Tensor, operands: Operands) -> Tensor: ...

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add to the gradients. `last` is the update's last micro-batch."""

    def step(self, apply: Callable[[dict[str, Tensor]], None]) -> None:
        """Call `apply` once, with the pieces of the gradients, averaged over the ranks. It changes `pieces`."""

    def publish(self) -> None:
        """Take notice of `pieces` that were changed outside a step."""


class ShardedEngine:
    def __init__(
        self,
        whole: Learner,
        divided: Learner,
        shard: Callable[[Learner], Shards],
        state: State,
        hyperparameters: Hyperparameters,
        seeds: StepSeeds,
        compile: bool = False,
    ) -> None:
        """`divided` trains. `whole` has a network of its own, where gathered weights are scored or inspected."""
        self._whole, self._seeds = whole, seeds
        self._hyperparameters = tree_map(lambda knob: knob.to(whole.device), hyperparameters)
        model = divided.network.model
        for name, tensor in named_tensors(model).items():
            tensor.data = unpack((state.buffers | state.weights)[name]).clone(memory_format=torch.contiguous_format)
        if compile:
            torch.compiler.reset()
            divided.network.forward = compiled(divided.network.forward)  # type: ignore[method-assign]
        self._shards = shards = shard(divided)
        self._learner = replace(divided, optimizer=replace(divided.optimizer, shard_group=shards.shard_group))
        own = _by_weight(state, lambda name, tensor: self._piece(name, tensor).clone())
        self._state = own._replace(
            weights={name: w if isinstance(w, Packed) else shards.pieces[name] for name, w in own.weights.items()},
            buffers=own.buffers | dict(model.named_buffers()),
        )
        self._release()
        for learner in (whole, divided):
            learner.network.train()

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        learner, share, samples = self._learner, batch.share, (batch.inputs[0], batch.targets[0])
        seen = {}
        if observe and learner.network.layers:
            with self._bound(step) as state:
                seen = health(self._whole, Live(self._whole), share, state, *samples)
        passes_left = len(share.cuts(learner.micro_batch))

        def differentiate(state: State, leaves: Leaves, inputs: Tensor, targets: Tensor, factor: Tensor) -> Pass:
            nonlocal passes_left
            passes_left -= 1
            probes = {key: probe.detach().requires_grad_() for key, probe in leaves.probes.items()}
            operands = learner.operands(state, leaves._replace(probes=probes))
            loss = learner.objective.loss(self._shards.forward(inputs, operands), targets)
            outputs = learner.network.heard()
            self._shards.backward(loss * (factor * share.world.size), last=not passes_left)
            return Pass(loss.detach(), Leaves({}, {}, tree_map(lambda probe: probe.grad, probes)), outputs)

        self._seeds.enter(step)
        weightless = self._state._replace(weights={}, working={})
        gradients = exchange(learner, self._state, learner.gradients(weightless, *samples, share, differentiate), share)

        def apply(grads: dict[str, Tensor]) -> None:
            seen.update(update(learner, self._state, self._hyperparameters, gradients._replace(weights={**grads})))
            self._widen()

        self._shards.step(apply)
        if learner.network.tap:
            seen |= {f"gradient/{name}": self._gather(name, seen[f"gradient/{name}"]) for name in self._state.weights}
        return one_member(seen) if observe else {}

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
        tensor = piece.new_zeros(self._whole.survey.trained[name])
        self._piece(name, tensor).copy_(piece.detach())
        return self._shards.shard_group.sum(tensor.view(-1).view(torch.uint8)).view(piece.dtype).view(tensor.shape)

    def _gathered(self) -> State:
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
            return first_fault(self._whole, batch.share, state, batch.inputs[0], batch.targets[0])

    def weights(self) -> dict[str, Tensor]:
        return one_member(self._whole.export(self._gathered()))

    def state(self) -> dict[str, Tensor]:
        whole = _by_weight(self._state, lambda name, piece: self._gather(name, piece).cpu())
        return one_member(named_leaves(tree_map(Tensor.cpu, whole)))

    def load(self, state: dict[str, Tensor]) -> None:
        owners = named_leaves(_by_weight(self._state, lambda name, _: name))
        own = {
            path: self._piece(name, state[path][0])[None] if isinstance(name, str) else state[path]
            for path, name in owners.items()
        }
        restore(self._state, own, 0)
        self._widen()
        self._shards.publish()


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
