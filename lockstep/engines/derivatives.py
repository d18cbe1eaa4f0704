"""Two ways to differentiate a learner's loss: autograd on the live network, and `torch.func` for vmap."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward

from lockstep.core.trees import tree_map
from lockstep.engines.learner import Learner, Leaves, Pass
from lockstep.engines.state import State, commit
from lockstep.modules.info import named_tensors
from lockstep.precision.linear import Operands
from lockstep.precision.storage import Packed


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
            return learner.objective.loss(learner.network.forward(inputs, operands), targets)

        self._learner, self._eager, self._full = learner, loss, compile(loss) if compile else loss
        self._plain_operands: Operands | None = None  # where no layer is converted, they never change

    def __call__(self, state: State, leaves: Leaves, inputs: Tensor, targets: Tensor, factor: Tensor) -> Pass:
        learner = self._learner
        sinks = [tensor for sink in leaves.sinks.values() for tensor in sink]
        flat = [*leaves.weights.values(), *(leaf.requires_grad_() for leaf in (*sinks, *leaves.probes.values()))]
        operands = self._plain_operands or learner.operands(state, leaves)
        self._plain_operands = None if learner.network.layers else operands
        # A short last batch runs eagerly, which costs less than compiling for its shape.
        loss = (self._full if inputs.shape[0] == learner.micro_batch else self._eager)(inputs, targets, operands)
        outputs = learner.network.heard()
        # What `torch.autograd.grad` calls, without the checks that are a tenth of a small model's step.
        found = _engine_run_backward((loss,), (factor,), False, False, tuple(flat), True, accumulate_grad=False)
        grads = (torch.zeros_like(leaf) if grad is None else grad for leaf, grad in zip(flat, found, strict=True))
        return Pass(
            loss.detach(),
            Leaves(
                {name: next(grads) for name in leaves.weights},
                {name: Packed(next(grads), next(grads)) for name in leaves.sinks},
                {name: next(grads) for name in leaves.probes},
            ),
            outputs,
        )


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
