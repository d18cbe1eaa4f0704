"""The two ways to apply an update: by the pure rules of `optim/rules.py`, or by the member's own optimizer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.core.pieces import on_the_whole
from lockstep.core.world import World
from lockstep.engines.functional import FunctionalModel, Hyperparameters, Number, State, commit
from lockstep.optim.rules import LambRule, MuonRule, Update, UpdateRule
from lockstep.optim.scheduled import ScheduledOptimizer
from lockstep.precision.storage import Stored, store_all, stored_dtype, unpack


class PlannedUpdate(NamedTuple):
    grads: Mapping[str, Stored]
    factor: Number  # unscales and clips them
    rate_factor: Number  # of the schedule
    condition: Tensor | bool  # whether it is to be made at all


def times(value: Number, factor: Number) -> Number:
    """A factor of exactly 1.0 costs no operation."""
    return value if isinstance(factor, float) and factor == 1 else value * factor


def multiply(grads: Mapping[str, Stored], factor: Number) -> None:
    """In place, for gradients that are not packed."""
    if grads and (isinstance(factor, Tensor) or factor != 1):
        torch._foreach_mul_(list(grads.values()), factor)  # type: ignore[arg-type]


def apply_optimizer(
    model: FunctionalModel,
    state: State,
    optimizer: ScheduledOptimizer,
    planned: PlannedUpdate,
    closure: Callable[[], Tensor] | None,
) -> None:
    """Unless it works in place, the optimizer is lent the weights, which may be packed or be the rows of a stack."""
    grads, factor, rate_factor, condition = planned
    parameters = optimizer.parameters
    if not optimizer.in_place:
        optimizer.point_at({name: unpack(weight) for name, weight in state.weights.items()})
        grads = {name: torch.empty_like(parameters[name]).copy_(unpack(grad)) for name, grad in grads.items()}
        for name, grad in grads.items():
            parameters[name].grad = grad
    multiply(grads, factor)
    skip = ~condition if isinstance(condition, Tensor) else None
    optimizer.step(float(rate_factor) if skip is None else rate_factor, closure, skip)
    if not optimizer.in_place:
        optimizer.optimizer.zero_grad()
        for name in state.weights:
            _take(state, {name: Update(parameters[name].data, {}, {})}, condition, model.shard_group)


def apply_rules(
    model: FunctionalModel, state: State, hyperparameters: Hyperparameters, planned: PlannedUpdate
) -> dict[str, Tensor]:
    """Gives LAMB's statistics."""
    statistics: dict[str, Tensor] = {}
    updates = _updates(model, state, hyperparameters, planned)
    shares_amaxes = model.shard_group.size > 1 and model.network.precision.level  # which then travel together
    for taken in [dict(updates)] if shares_amaxes else (dict([one]) for one in updates):
        _take(state, taken, planned.condition, model.shard_group)
        statistics |= {f"lamb/{name}/{key}": of for name, new in taken.items() for key, of in new.statistics.items()}
    return statistics


def _updates(
    model: FunctionalModel, state: State, hyperparameters: Hyperparameters, planned: PlannedUpdate
) -> Iterator[tuple[str, Update]]:
    """The new weights and moments: one at a time, so that a storage level holds only one in fp32."""
    grads, factor, rate_factor, condition = planned
    shard_group = model.shard_group

    def tensors(rule: UpdateRule, name: str) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        moments = {moment: unpack(state.moments[moment][name]) for moment in rule.moments}
        return unpack(state.weights[name]), times(unpack(grads[name]), factor), moments

    for number, (rule, names) in enumerate(model.groups or ()):
        reached = [name for name in names if name in grads]
        shared = hyperparameters[str(number)] | {"lr": times(hyperparameters[str(number)]["lr"], rate_factor)}
        corrections = _bias_corrections(state, reached, shared, condition) if rule.counts_steps and reached else {}
        own = {name: shared | {key: of[index] for key, of in corrections.items()} for index, name in enumerate(reached)}
        if isinstance(rule, LambRule) and shard_group.size > 1:
            squares = shard_group.sum_all([rule.squares(*tensors(rule, name), own[name]) for name in reached])
            for name, of_the_whole in zip(reached, squares, strict=True):
                own[name]["squares"] = of_the_whole
        for name in reached:
            if isinstance(rule, MuonRule) and model.starts:
                shape = torch.Size(model.network.shapes[name])
                orthogonalize = on_the_whole(rule.direction, shape, model.starts[name], shard_group)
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


def _take(state: State, updates: dict[str, Update], condition: Tensor | bool, shard_group: World) -> None:
    def write(pairs: Sequence[tuple[Stored, Tensor]]) -> None:
        stored = store_all([(values, stored_dtype(old)) for old, values in pairs], shard_group)
        commit([old for old, _ in pairs], stored, condition)

    weights = [(state.weights[name], new.weight) for name, new in updates.items()]
    moments = [(state.moments[key][name], of) for name, new in updates.items() for key, of in new.moments.items()]
    write(weights + moments)
    write([(state.working[name], unpack(state.weights[name])) for name in updates if name in state.working])
