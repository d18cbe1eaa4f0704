"""Two ways to differentiate a learner's loss: autograd on the live network, and `torch.func` for vmap."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lockstep.engines.learner import Learner, Leaves, Pass
from lockstep.engines.state import State, commit
from lockstep.engines.survey import named_tensors
from lockstep.precision.linear import Operands
from lockstep.trees import named_leaves, tree_map


def bind(learner: Learner, state: State) -> State:
    """Make the network's own tensors those of the state, as `Live` needs. Use the state that this returns."""
    own = named_tensors(learner.network.model)
    for name, tensor in own.items():
        tensor.data = (state.buffers | state.weights)[name]  # type: ignore[assignment]
    return state._replace(
        weights={name: own.get(name, weight) for name, weight in state.weights.items()},
        buffers={name: own[name] for name in state.buffers},
    )


class Live:
    """Ordinary autograd, with which hooks, activation checkpointing and data-dependent branches all work."""

    def __init__(self, learner: Learner, compile: Callable[..., Callable[..., Tensor]] | None = None) -> None:
        def loss(inputs: Tensor, targets: Tensor, operands: Operands) -> Tensor:
            return learner.objective.loss(learner.network(inputs, operands), targets)

        self._learner, self._eager, self._full = learner, loss, compile(loss) if compile else loss

    def __call__(self, state: State, leaves: Leaves, inputs: Tensor, targets: Tensor, factor: Tensor) -> Pass:
        flat = [leaf.requires_grad_() for leaf in named_leaves(leaves).values()]
        # A short last batch runs eagerly, which costs less than compiling for its shape.
        run = self._full if len(inputs) == self._learner.micro_batch else self._eager
        loss = run(inputs, targets, self._learner.operands(state, leaves))
        outputs = self._learner.network.heard()
        grads = iter(torch.autograd.grad(loss, flat, factor, materialize_grads=True))
        return Pass(loss.detach(), tree_map(lambda _: next(grads), leaves), outputs)


class Functional:
    def __init__(self, learner: Learner) -> None:
        self._learner = learner

    def __call__(self, state: State, leaves: Leaves, inputs: Tensor, targets: Tensor, factor: Tensor) -> Pass:
        def scaled_loss(leaves: Leaves, buffers: dict[str, Tensor]) -> tuple[Tensor, Any]:
            outputs = self._learner.outputs(state._replace(buffers=buffers), leaves, inputs)
            loss = self._learner.objective.loss(outputs, targets)
            return loss * factor, (loss, self._learner.network.heard())

        # BatchNorm writes into its buffers, and a frozen member's must stay as they were.
        buffers = tree_map(torch.clone, state.buffers)
        grads, (loss, outputs) = torch.func.grad(scaled_loss, has_aux=True)(leaves, buffers)
        if buffers:
            commit(state.buffers, buffers, state.alive & loss.isfinite())
        return Pass(loss, grads, outputs)
