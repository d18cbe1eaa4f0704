"""The second half of a step: unscale, check, clip, apply the rule, average, and move the scales."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from lockstep.engines.learner import Gradients, Learner
from lockstep.engines.state import State, commit
from lockstep.optim.foreign import MEMORY, ForeignRule
from lockstep.optim.optimizer import Hyperparameters
from lockstep.optim.rules import Rates, Update, squared_norm
from lockstep.precision.storage import store_like, unpack


@torch.no_grad()
def update(
    learner: Learner,
    state: State,
    hyperparameters: Hyperparameters,
    gradients: Gradients,
    grad_norm: Tensor | None = None,
    peek: bool = False,
) -> dict[str, Tensor]:
    """Apply the gradients in place, unless the step is skipped or the member has diverged. Return what was seen.

    With `peek` the host reads that decision, which is free on a CPU and saves a pass over every tensor.
    """
    scaling, optimizer = learner.precision.loss_scaling, learner.optimizer
    if grad_norm is None:
        squares = torch.stack([squared_norm(unpack(grad)) for grad in gradients.weights.values()])
        grad_norm = optimizer.shard_group.sum(squares.sum()).sqrt()
    finite = grad_norm < math.inf
    alive = state.alive & (gradients.loss.abs() < math.inf) & scaling.survives(state.loss_scale, finite)
    applied = alive & finite
    seen = revealed(learner, state, gradients)

    factor = None
    if scaling.enabled:
        factor = 1 / state.loss_scale.value
        grad_norm = grad_norm * factor
    if optimizer.clips:
        clip = (hyperparameters.clip_norm / (grad_norm + 1e-6)).clamp(max=1)
        factor = clip if factor is None else factor * clip

    def grad_of(name: str) -> Tensor:
        return unpack(gradients.weights[name]) if factor is None else unpack(gradients.weights[name]) * factor

    condition, rates = bool(applied) if peek else applied, optimizer.rates(hyperparameters, state.updates)
    seen |= {"train/grad_norm": grad_norm, "train/lr": rates.lr}
    for name, new in _proposals(learner, state, grad_of, rates, condition):
        _take(learner, state, name, new.weight, condition)
        seen |= {f"lamb/{name}/{statistic}": value for statistic, value in new.statistics.items()}

    move_scales(learner, state, gradients, condition)
    state.alive.copy_(alive)
    state.steps.add_(alive)
    state.updates.add_(applied)
    if scaling.dynamic:
        commit(state.loss_scale, scaling.after(state.loss_scale, finite), alive)
        seen["train/skipped_steps"] = state.steps - state.updates
    return seen


def revealed(learner: Learner, state: State, gradients: Gradients) -> dict[str, Tensor]:
    """What the passes have shown, before the update."""
    seen = {"train/loss": gradients.loss}
    if learner.precision.loss_scaling.enabled:
        seen["train/loss_scale"] = state.loss_scale.value.clone()
    if learner.network.tap:
        seen |= {f"output/{name}": output for name, output in gradients.outputs.items()}
        seen |= {f"gradient/{name}": unpack(g) / state.loss_scale.value for name, g in gradients.weights.items()}
    return seen


def move_scales(learner: Learner, state: State, gradients: Gradients, condition: Tensor | bool) -> None:
    """Those of delayed FP8 scaling."""
    if learner.delayed and learner.precision.recipe:
        amax = learner.by_layer(gradients.readings, torch.amax)[..., 0]
        commit(state.history, state.history.after(amax, learner.precision.recipe), condition)


def _proposals(
    learner: Learner, state: State, grad_of: Callable[[str], Tensor], rates: Rates, condition: Tensor | bool
) -> Iterator[tuple[str, Update]]:
    """Move the moments, and give the new weights: one at a time, so that a storage level holds only one in fp32."""
    optimizer = learner.optimizer
    if not isinstance(optimizer.rule, ForeignRule):
        for name, weight in state.weights.items():
            moments = [moment[name] for moment in state.moments.values()]
            vector = len(learner.survey.trained[name]) <= 1
            new = optimizer.update(unpack(weight), grad_of(name), tuple(map(unpack, moments)), rates, vector)
            for old, values in zip(moments, new.moments, strict=True):
                commit(old, store_like(values, old, optimizer.shard_group), condition)
            yield name, new
    elif condition:
        weights = {name: unpack(weight) for name, weight in state.weights.items()}
        memory = {path: unpack(held) for path, held in state.moments[MEMORY].items()}
        grads, remembered = {name: grad_of(name) for name in weights}, memory if state.updates else None
        weights, new_memory = optimizer.rule(weights, grads, remembered, float(rates.lr))
        commit(memory, new_memory, True)
        yield from ((name, Update(weight, (), {})) for name, weight in weights.items())


def _take(learner: Learner, state: State, name: str, values: Tensor, condition: Tensor | bool) -> None:
    """Store a new weight, and bring its copies along."""
    weight, shard_group = state.weights[name], learner.optimizer.shard_group
    commit(weight, store_like(values, weight, shard_group), condition)
    if name in state.working:
        commit(state.working[name], store_like(unpack(weight), state.working[name], shard_group), condition)
    if learner.optimizer.ema:
        average = state.average[name]
        commit(average, average.lerp(unpack(weight), 1 - learner.optimizer.ema), condition)
