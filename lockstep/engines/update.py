"""The second half of a functional step: apply the rules, average, and move the scales."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from lockstep.core.pieces import on_the_whole
from lockstep.core.world import ALONE, World
from lockstep.engines.learner import Gradients, Learner
from lockstep.engines.state import State, commit
from lockstep.engines.step import Limits, captured, decide, times
from lockstep.optim.rules import LambRule, MuonRule, Update, UpdateRule, squared_norm
from lockstep.optim.scheduled import ScheduledOptimizer
from lockstep.precision.storage import Stored, store_all, stored_dtype, unpack

# One member's, as tensors, so that one compiled step serves every value: its limits, and each group's under its number.
Hyperparameters = dict[str, dict[str, Tensor]]


def hyperparameters_of(optimizer: ScheduledOptimizer, limits: Limits, by_rule: bool) -> dict[str, dict[str, float]]:
    """Read one member's hyperparameters as floats, which are quicker to gather than tensors."""
    own = {"clip_norm": limits.clip_norm or math.inf, "warmup_steps": limits.warmup_steps, "lr": optimizer.peak_rate}
    groups = optimizer.hyperparameters() if by_rule else []
    return {"member": own, **{str(number): group for number, group in enumerate(groups)}}


@torch.no_grad()
def update(
    learner: Learner,
    state: State,
    hyperparameters: Hyperparameters,
    gradients: Gradients,
    grad_norm: Tensor | None = None,
    optimizer: ScheduledOptimizer | None = None,
    host_sync: bool = False,
    shard_group: World = ALONE,
    starts: Mapping[str, int] | None = None,
) -> dict[str, Tensor]:
    """Apply the gradients in place, unless the step is skipped or the member has diverged. Return the step's metrics.

    With `host_sync` the host reads that decision, which is free on a CPU and saves a pass over every tensor. So
    it does for a member's own `optimizer` that cannot skip. Each rank of the `shard_group` has a flat piece of every
    tensor, and `starts` says where that begins.
    """
    network = learner.network
    settings = learner.settings
    member = hyperparameters["member"]
    scaling = network.precision.loss_scaling
    observed = gradients.observed
    if grad_norm is None:
        squares = [squared_norm(unpack(grad)) for grad in gradients.weights.values()]
        grad_norm = shard_group.sum(torch.stack(squares or [torch.zeros_like(observed.loss)]).sum()).sqrt()
    clip_norm = member["clip_norm"] if learner.clips else None
    decision = decide(observed, grad_norm, state.alive, settings.task, scaling, state.loss_scale, clip_norm)
    alive, finite, _, factor, metrics = decision
    applied = alive & finite
    if network.recorder:
        metrics |= captured(observed, {name: unpack(grad) for name, grad in gradients.weights.items()}, decision)

    def grad_of(name: str) -> Tensor:
        return times(unpack(gradients.weights[name]), factor)

    condition = bool(applied) if host_sync or (optimizer and not optimizer.can_skip) else applied
    schedule = settings.schedule
    rate_factor = None if schedule.is_constant else schedule.factor(state.updates, member["warmup_steps"])
    rate = torch.full_like(member["lr"], optimizer.peak_rate) if optimizer else member["lr"]
    metrics["train/lr"] = rate if rate_factor is None else rate * rate_factor
    if optimizer:
        proposals = _by_optimizer(optimizer, state, gradients, grad_of, rate_factor, condition)
    else:
        proposals = _by_rules(
            learner, state, hyperparameters, gradients, grad_of, rate_factor, condition, shard_group, starts
        )
    shares_amaxes = shard_group.size > 1 and network.precision.level  # which then travel together
    for taken in [dict(proposals)] if shares_amaxes else (dict([proposal]) for proposal in proposals):
        _take(state, taken, condition, shard_group)
        metrics |= {f"lamb/{name}/{key}": value for name, new in taken.items() for key, value in new.statistics.items()}

    for name, average in state.average.items():
        commit(average, average.lerp(unpack(state.weights[name]), 1 - (settings.ema or 0)), condition)
    if observed.readings:
        commit(state.history, network.next_history(state.history, observed.amaxes()), condition)
    state.alive.copy_(alive)
    state.steps.add_(alive)
    state.updates.add_(applied)
    if scaling.dynamic:
        commit(state.loss_scale, scaling.after(state.loss_scale, finite), alive)
        metrics["train/skipped_steps"] = state.steps - state.updates
    return metrics


def _by_rules(
    learner: Learner,
    state: State,
    hyperparameters: Hyperparameters,
    gradients: Gradients,
    grad_of: Callable[[str], Tensor],
    rate_factor: Tensor | None,
    condition: Tensor | bool,
    shard_group: World,
    starts: Mapping[str, int] | None,
) -> Iterator[tuple[str, Update]]:
    """The new weights and moments: one at a time, so that a storage level holds only one in fp32."""

    def tensors(rule: UpdateRule, name: str) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        moments = {moment: unpack(state.moments[moment][name]) for moment in rule.moments}
        return unpack(state.weights[name]), grad_of(name), moments

    for number, (rule, names) in enumerate(learner.groups or ()):
        reached = [name for name in names if name in gradients.weights]
        shared = dict(hyperparameters[str(number)])
        if rate_factor is not None:
            shared["lr"] = shared["lr"] * rate_factor
        corrections = _bias_corrections(state, reached, shared, condition) if rule.counts_steps and reached else {}
        own = {name: shared | {key: of[index] for key, of in corrections.items()} for index, name in enumerate(reached)}
        if isinstance(rule, LambRule) and shard_group.size > 1:
            squares = shard_group.sum_all([rule.squares(*tensors(rule, name), own[name]) for name in reached])
            for name, of_the_whole in zip(reached, squares, strict=True):
                own[name]["squares"] = of_the_whole
        for name in reached:
            if isinstance(rule, MuonRule) and starts:
                shape = torch.Size(learner.network.shapes[name])
                orthogonalize = on_the_whole(rule.direction, shape, starts[name], shard_group)
                yield name, rule(*tensors(rule, name), own[name], orthogonalize)
            else:
                yield name, rule(*tensors(rule, name), own[name])


def _bias_corrections(
    state: State, names: list[str], group: Mapping[str, Tensor], condition: Tensor | bool
) -> dict[str, tuple[Tensor, ...]]:
    """Count an update of these weights, and give 1 - beta ** t for each."""
    steps = torch.stack([state.parameter_steps[name] for name in names]) + 1
    for name in names:
        state.parameter_steps[name].add_(condition)
    return {f"bias_correction{k}": (-(steps * (-group[f"one_minus_beta{k}"]).log1p()).expm1()).unbind() for k in (1, 2)}


def _by_optimizer(
    optimizer: ScheduledOptimizer,
    state: State,
    gradients: Gradients,
    grad_of: Callable[[str], Tensor],
    rate_factor: Tensor | None,
    condition: Tensor | bool,
) -> Iterator[tuple[str, Update]]:
    if condition is False:
        return
    skip = ~condition if isinstance(condition, Tensor) else None
    factor = 1.0 if rate_factor is None else rate_factor.item() if skip is None else rate_factor
    weights = {name: unpack(weight) for name, weight in state.weights.items()}
    grads = {name: grad_of(name) for name in gradients.weights}
    for name, weight in optimizer.step_on(weights, grads, factor, skip).items():
        yield name, Update(weight, {}, {})


def _take(state: State, updates: dict[str, Update], condition: Tensor | bool, shard_group: World) -> None:
    def write(pairs: Sequence[tuple[Stored, Tensor]]) -> None:
        stored = store_all([(values, stored_dtype(old)) for old, values in pairs], shard_group)
        commit([old for old, _ in pairs], stored, condition)

    weights = [(state.weights[name], new.weight) for name, new in updates.items()]
    moments = [(state.moments[key][name], of) for name, new in updates.items() for key, of in new.moments.items()]
    write(weights + moments)
    write([(state.working[name], unpack(state.weights[name])) for name in updates if name in state.working])
