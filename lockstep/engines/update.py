"""The second half of a step: unscale, check, clip, apply the rule, average, and move the scales."""

import math

import torch
from torch import Tensor

from lockstep.engines.learner import Gradients, Learner
from lockstep.engines.state import State, commit
from lockstep.optim.optimizer import Knobs
from lockstep.optim.rules import norm
from lockstep.precision.storage import store_like, unpack


@torch.no_grad()
def update(learner: Learner, state: State, knobs: Knobs, gradients: Gradients, peek: bool = False) -> dict[str, Tensor]:
    """Apply the gradients in place, unless the step is skipped or the member has diverged. Return what was seen.

    With `peek` the host reads that decision, which is free on a CPU and saves a pass over every tensor.
    """
    scaling, optimizer = learner.precision.loss_scaling, learner.optimizer
    grad_norm = torch.stack([norm(unpack(grad)) for grad in gradients.weights.values()]).square().sum().sqrt()
    finite = grad_norm < math.inf
    alive = state.alive & (gradients.loss.abs() < math.inf) & scaling.survives(state.loss_scale, finite)
    applied = alive & finite
    seen = {"train/loss": gradients.loss}

    factor = None
    if scaling.enabled:
        factor = 1 / state.loss_scale.value
        grad_norm = grad_norm * factor
        seen["train/loss_scale"] = state.loss_scale.value.clone()
    if optimizer.clips:
        clip = (knobs.clip_norm / (grad_norm + 1e-6)).clamp(max=1)
        factor = clip if factor is None else factor * clip
    condition = bool(applied) if peek else applied
    seen |= {"train/grad_norm": grad_norm} | _step_weights(learner, state, knobs, gradients, factor, condition)

    if learner.delayed and learner.precision.recipe:
        amax = learner.by_layer(gradients.readings, torch.amax)[..., 0]
        commit(state.history, state.history.after(amax, learner.precision.recipe), condition)
    state.alive.copy_(alive)
    state.steps.add_(alive)
    state.updates.add_(applied)
    if scaling.dynamic:
        commit(state.loss_scale, scaling.after(state.loss_scale, finite), alive)
        seen["train/skipped_steps"] = state.steps - state.updates
    return seen


def _step_weights(
    learner: Learner, state: State, knobs: Knobs, gradients: Gradients, factor: Tensor | None, condition: Tensor | bool
) -> dict[str, Tensor]:
    """One tensor at a time, so that a storage level never holds more than one in fp32."""
    rates = learner.optimizer.rates(knobs, state.updates)
    seen = {"train/lr": rates.lr}
    for name, weight in state.weights.items():
        grad = unpack(gradients.weights[name])
        moments = [moment[name] for moment in state.moments.values()]
        new = learner.optimizer.update(
            unpack(weight), grad if factor is None else grad * factor, tuple(map(unpack, moments)), rates
        )
        for old, values in zip((weight, *moments), (new.weight, *new.moments), strict=True):
            commit(old, store_like(values, old), condition)
        if name in state.working:
            commit(state.working[name], store_like(unpack(weight), state.working[name]), condition)
        if learner.optimizer.ema:
            average = state.average[name]
            commit(average, average.lerp(unpack(weight), 1 - learner.optimizer.ema), condition)
        seen |= {f"lamb/{name}/{statistic}": value for statistic, value in new.statistics.items()}
    return seen
