"""Extra eager passes that look inside a step. They leave the training as it was, bit for bit."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lockstep.core.batch import BatchShard
from lockstep.core.trees import tree_map
from lockstep.engines.derivatives import Live, bind
from lockstep.engines.learner import Differentiate, Learner
from lockstep.engines.state import State, commit
from lockstep.precision.linear import READINGS
from lockstep.precision.scaling import ROLES
from lockstep.precision.storage import unpack


def health(
    learner: Learner, differentiate: Differentiate, share: BatchShard, state: State, inputs: Tensor, targets: Tensor
) -> dict[str, Tensor]:
    """What quantisation does to each converted layer's input, weight and gradient on this rank's samples."""
    buffers = tree_map(torch.clone, state.buffers)
    readings = learner.gradients(state, inputs, targets, share, differentiate, len(READINGS)).readings
    commit(state.buffers, buffers, True)
    largest, mean = learner.by_layer(readings, torch.amax), learner.by_layer(readings, torch.mean)
    values = torch.cat([largest[..., :1], mean[..., 1:]], -1).flatten()
    names = [
        f"fp8/{layer}/{role}/{reading}" for layer in learner.network.layers for role in ROLES for reading in READINGS
    ]
    return dict(zip(names, values.unbind(), strict=True))


def first_fault(learner: Learner, share: BatchShard, state: State, inputs: Tensor, targets: Tensor) -> str | None:
    """Where one member's step first leaves the finite numbers: in a weight, going forward, or coming back."""
    faults = [f"the weight {name}" for name, weight in state.weights.items() if not _finite(unpack(weight))]

    def check(place: str, values: Tensor) -> None:
        if not _finite(values):
            faults.append(place)

    def watch(name: str, _module: Any, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            check(f"the output of {name}", output)
            if output.requires_grad:
                output.register_hook(partial(check, f"the gradient that reaches {name}"))

    modules = learner.network.model.named_modules()
    hooks = [module.register_forward_hook(partial(watch, name or "the model")) for name, module in modules]
    try:
        gradients = learner.gradients(bind(learner, state), inputs, targets, share, Live(learner))
    finally:
        for hook in hooks:
            hook.remove()
    check("the loss", gradients.loss)
    for name in reversed(state.weights):
        check(f"the norm of the gradient of {name}", unpack(gradients.weights[name]).square().sum())
    check(
        "the norm of all gradients", torch.stack([unpack(g).square().sum() for g in gradients.weights.values()]).sum()
    )
    return f"{faults[0]} is not finite" if faults else None


def _finite(values: Tensor) -> bool:
    return bool(values.isfinite().all())
