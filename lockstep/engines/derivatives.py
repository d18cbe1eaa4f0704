"""Two ways to differentiate a learner's loss: autograd on the live network, and `torch.func` for vmap."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lockstep.core.batch import BatchShard, Inputs
from lockstep.core.trees import tree_map
from lockstep.engines.diagnosis import first_nonfinite, health
from lockstep.engines.learner import Differentiate, Gradients, Learner, Leaves
from lockstep.engines.stack.noise import drawing_by_member
from lockstep.engines.state import State, commit
from lockstep.engines.step import Observed, forward_backward
from lockstep.modules.tensors import named_tensors
from lockstep.precision.arithmetic import READINGS
from lockstep.precision.storage import Packed, Stored


def bind(learner: Learner, state: State) -> State:
    """Make the network's own tensors those of the state, as `live` needs. Use the state that this returns."""
    own = named_tensors(learner.network.model)
    tensors: dict[str, Any] = state.buffers | state.weights
    for name in own.keys() & tensors.keys():
        own[name].data = tensors[name]
    return state._replace(
        weights={name: own.get(name, weight) for name, weight in state.weights.items()},
        buffers={name: own.get(name, buffer) for name, buffer in state.buffers.items()},
    )


def live(learner: Learner, state: State, leaves: Leaves, inputs: Inputs, targets: Tensor, factor: Tensor) -> Gradients:
    """Ordinary autograd, with which hooks, activation checkpointing and data-dependent branches all work."""
    network = learner.network
    sinks = tree_map(lambda sink: sink.detach().requires_grad_(), leaves.sinks)
    operands = learner.operands(state, leaves._replace(sinks=sinks))
    observed = forward_backward(network, learner.settings.task, inputs, targets, operands, factor)
    learner.check_frozen()
    state.buffers.update(network.model.named_buffers())  # the model may have assigned new ones
    grads: dict[str, Stored] = {name: w.grad.to_dense() for name, w in leaves.weights.items() if w.grad is not None}
    for name, (data, step) in sinks.items():
        if data.grad is not None and step.grad is not None:
            grads[name] = Packed(data.grad, step.grad)
    network.zero_grad()
    return Gradients(grads, observed)


def functional(
    learner: Learner, state: State, leaves: Leaves, inputs: Inputs, targets: Tensor, factor: Tensor, noisy: bool = False
) -> Gradients:
    """Differentiate with `torch.func.grad`, which vmap can take. With `noisy`, each member has its own generator."""
    reached: set[str] = set()  # `torch.func.grad` gives zeros for the others, on which an optimizer would act
    recorded: list[dict[str, Tensor]] = []  # to which the backward pass adds, after the loss has returned
    reads = leaves.probe.shape[-1] > 0

    def note(name: str, grad: Tensor | None) -> None:
        if grad is not None:
            reached.add(name)

    def scaled_loss(varied: tuple[Any, ...], buffers: dict[str, Tensor]) -> tuple[Tensor, Any]:
        own = leaves._replace(**dict(zip(Leaves._fields, varied, strict=False)))
        for name, leaf in (own.weights | {name: sink.step for name, sink in own.sinks.items()}).items():
            leaf.register_hook(partial(note, name))
        with drawing_by_member() if noisy else nullcontext():
            outputs, buffers = learner.outputs(state._replace(buffers=buffers), own, inputs)
            total, count, numbers = learner.settings.task.loss(outputs, targets)
        count = count if isinstance(count, Tensor) else torch.full_like(total, count)
        recorded.append(learner.network.activations())
        return total * factor, (total, count, numbers, buffers)

    # BatchNorm writes into its buffers, and a frozen member's must stay as they were.
    copies = tree_map(torch.clone, state.buffers)
    found, (loss, count, numbers, buffers) = torch.func.grad(scaled_loss, has_aux=True)(leaves[: 2 + reads], copies)
    if buffers:
        commit(state.buffers, buffers, state.alive & loss.isfinite())
    grads = {name: grad for name, grad in (found[0] | found[1]).items() if name in reached}
    activations = {name: values.clone() for name, values in recorded[0].items()}
    return Gradients(grads, Observed(loss, count, list(found[2:]), activations, numbers))


def health_of(
    learner: Learner, differentiate: Differentiate, shard: BatchShard, state: State, inputs: Inputs, targets: Tensor
) -> dict[str, Tensor]:
    """Make an extra pass for the quantised layers' readings. Call it inside `preserved`: it may move buffers."""
    state = state._replace(buffers=tree_map(torch.clone, state.buffers))
    gradients = learner.gradients(differentiate, shard, state, inputs, targets, len(READINGS))
    return health(learner.network, gradients.observed.readings)


def nonfinite_in(learner: Learner, shard: BatchShard, state: State, inputs: Inputs, targets: Tensor) -> str | None:
    """Replay one member's step on the live network."""
    bound = bind(learner, state)

    def replay() -> tuple[Tensor, dict[str, Stored]]:
        gradients = learner.gradients(partial(live, learner), shard, bound, inputs, targets)
        return gradients.observed.loss, gradients.weights

    return first_nonfinite(learner.network, state.weights, replay)
