"""A step, wherever it runs: it passes each micro-batch forward and back, decides on the update, and makes it.

The engines differ only in where the tensors lie, and in what the ranks exchange between the passes and the update.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.core import torch_private
from lockstep.core.batch import BatchShard, Inputs, collated
from lockstep.core.pieces import on_the_whole
from lockstep.core.trees import select, tree_map
from lockstep.core.world import World
from lockstep.engines.functional import FunctionalModel, Hyperparameters, Number, State, commit
from lockstep.engines.observers import captured
from lockstep.optim.rules import LambRule, MuonRule, Update, UpdateRule, squared_norm
from lockstep.optim.scheduled import ScheduledOptimizer
from lockstep.precision.context import QuantizerInputs
from lockstep.precision.stochastic import pass_key
from lockstep.precision.storage import Packed, Stored, store_all, store_like, stored_dtype, unpack
from lockstep.precision.wrapper import PrecisionWrapper
from lockstep.tasks.task import Task, reciprocal

Forward = Callable[[Inputs, QuantizerInputs], Tensor]


class Observed(NamedTuple):
    """The loss, count, amaxes and activations of a step, or of a part of it."""

    loss: Tensor  # the `total` of a `Loss`
    counted: Tensor | float
    readings: list[Tensor]  # of the converted layers, each [layers, calls, roles, readings]
    activations: dict[str, Tensor]  # if the network captures them
    numbers: dict[str, Tensor]  # that the objective reports beside its loss

    def plus(self, part: "Observed", number: int, share: float) -> "Observed":
        """Add micro-batch `number`, which has this share of the samples."""
        return Observed(
            self.loss + part.loss * share,
            self.counted + part.counted * share,
            self.readings + part.readings,
            self.activations | {f"{number}/{name}": output for name, output in part.activations.items()},
            {name: self.numbers.get(name, 0.0) + value * share for name, value in part.numbers.items()},
        )

    def amaxes(self) -> Tensor:
        """[layers, roles], over all calls."""
        return torch.cat(self.readings, 1)[..., 0].amax(1)


class Gradients(NamedTuple):
    weights: dict[str, Stored]  # of those that a pass has reached, still multiplied by the loss scale and the count
    observed: Observed


class MicroBatch(NamedTuple):
    inputs: Inputs
    targets: Tensor
    operands: QuantizerInputs
    factor: Number  # for its loss: the loss scale, times its share of the whole batch's samples
    is_last: bool


class Decision(NamedTuple):
    survives: Number  # false if the member diverges in this step
    finite: Number  # whether the gradients are; if not, a dynamic loss scale skips the step
    unscale: Number  # turns the summed gradients into the true ones
    factor: Number  # does that, and clips them
    metrics: dict[str, Number]


def forward_backward(
    network: PrecisionWrapper,
    task: Task,
    inputs: Inputs,
    targets: Tensor,
    operands: QuantizerInputs,
    factor: Number,
    forward: Forward | None = None,
    backward: Callable[[Tensor], object] = torch_private.backward,
) -> Observed:
    """Add to `.grad` that of the loss times `factor`. A wrapper of the network brings its `forward` and `backward`."""
    reads = operands.probe.shape[-1] > 0
    if reads:
        operands = operands._replace(probe=operands.probe.detach().requires_grad_())
    loss = task.loss((forward or network)(inputs, operands), targets)
    activations = network.activations()
    if loss.total.requires_grad:  # a model may skip all that it could train
        backward(times(loss.total, factor))
    readings = network.context.readings() if reads else []
    return Observed(loss.total.detach(), loss.counted, readings, activations, loss.numbers)


def autograd(model: FunctionalModel, part: MicroBatch, *wrapper: Any) -> Gradients:
    """Ordinary autograd, with which hooks, activation checkpointing and data-dependent branches all work.

    It gives the gradients of packed weights, and adds the others to `.grad`.
    """
    inputs, targets, operands, factor, _ = part
    if operands.sinks:
        operands = operands._replace(sinks=tree_map(lambda sink: sink.detach().requires_grad_(), operands.sinks))
    observed = forward_backward(model.network, model.settings.task, inputs, targets, operands, factor, *wrapper)
    sinks: Any = operands.sinks.items()
    return Gradients({name: Packed(d.grad, step.grad) for name, (d, step) in sinks if d.grad is not None}, observed)


def accumulate(
    model: FunctionalModel,
    differentiate: Callable[[MicroBatch], Gradients],
    shard: BatchShard,
    state: State,
    inputs: Inputs,
    targets: Tensor,
    operands: QuantizerInputs | None = None,
) -> Gradients:
    """This rank's term of the batch's gradients, however unevenly its samples fall into micro-batches."""
    network = model.network
    shared = operands or model.operands(state)
    scale = state.loss_scale.value if network.precision.loss_scaling.enabled else 1.0

    def passed(samples: tuple[Inputs, Tensor], number: int, share: float, is_last: bool) -> Gradients:
        own = shared
        if network.stochastic:
            own = shared._replace(key=pass_key(state.rounding_seed, state.counters["steps"], number, shard.world))
        return differentiate(MicroBatch(*collated(*samples), own, times(scale, share), is_last))

    if shard.total <= model.settings.micro_batch and shard.world.size == 1 and not network.recorder:
        return passed((inputs, targets), 0, 1.0, True)
    grads: dict[str, Stored] = {}
    observed = Observed(0.0, 0.0, [], {}, {})  # type: ignore[arg-type]
    parts = shard.micro_batches(model.settings.micro_batch)
    for number, (samples, share) in enumerate(parts):
        part = passed(select((inputs, targets), samples), number, share, number == len(parts) - 1)
        observed = observed.plus(part.observed, number, share)
        for name, grad in part.weights.items():
            grads[name] = store_like(unpack(grads[name]) + unpack(grad), grad) if name in grads else grad
        del part  # whose gradients would outlast the next pass
    return Gradients(grads, observed)


def collect(model: FunctionalModel, state: State, packed: Gradients) -> Gradients:
    """After `autograd`, take the other gradients and any new buffers from the network, to which the state is bound."""
    model.check_frozen()
    state.buffers.update(model.network.model.named_buffers())
    grads = {name: w.grad for name, w in state.weights.items() if isinstance(w, Tensor) and w.grad is not None}
    model.network.zero_grad()
    return Gradients({name: grad.to_dense() for name, grad in grads.items()} | packed.weights, packed.observed)


def bound_gradients(model: FunctionalModel, shard: BatchShard, state: State, *arguments: Any) -> Gradients:
    """`accumulate` by `autograd`, for a state that is bound to the network."""
    return collect(model, state, accumulate(model, partial(autograd, model), shard, state, *arguments))


def decide(model: FunctionalModel, state: State, observed: Observed, grad_norm: Number, clip_norm: Number) -> Decision:
    """Unscale, check and clip. The loss and `grad_norm` are those of the passes, before the count and the scale."""
    scaling = model.network.precision.loss_scaling
    scale = state.loss_scale
    on_host = isinstance(grad_norm, float)
    loss: Number
    loss, counted = (float(observed.loss), float(observed.counted)) if on_host else observed[:2]
    unscale = reciprocal(counted) if model.settings.task.counts else 1.0
    metrics = {"train/loss": times(loss, unscale)}
    if scaling.enabled:
        unscale = unscale / (scale.value.item() if on_host else scale.value)
        metrics["train/loss_scale"] = scale.value.clone()
    metrics["train/grad_norm"] = grad_norm = times(grad_norm, unscale)
    metrics |= {f"train/{name}": value for name, value in observed.numbers.items()}
    factor = unscale
    if model.clips:
        allowed = clip_norm / (grad_norm + 1e-6)
        factor = times(min(allowed, 1.0) if on_host else allowed.clamp(max=1), unscale)
    finite = grad_norm < math.inf
    survives = (abs(loss) < math.inf) & scaling.survives(scale, finite)
    return Decision(bool(survives) if on_host else survives, finite, unscale, factor, metrics)


@torch.no_grad()
def update(
    model: FunctionalModel,
    state: State,
    hyperparameters: Hyperparameters,
    gradients: Gradients,
    grad_norm: Number | None = None,
    optimizer: ScheduledOptimizer | None = None,
    host_sync: bool = False,
    closure: Callable[[], Tensor] | None = None,
    observe: bool = True,
) -> dict[str, Number]:
    """Apply the gradients in place, unless the step is skipped or the member has diverged. Return the step's metrics.

    With `host_sync` the host reads that decision, which is free on a CPU and saves a pass over every tensor. So it
    does for a member's own `optimizer` that cannot skip.
    """
    network = model.network
    scaling = network.precision.loss_scaling
    member = hyperparameters["member"]
    counters = state.counters
    grads, observed = gradients
    if grad_norm is None:
        squares = [squared_norm(unpack(grad)) for grad in grads.values()]
        grad_norm = model.shard_group.sum(torch.stack(squares or [torch.zeros_like(observed.loss)]).sum()).sqrt()
    survives, finite, unscale, factor, metrics = decide(model, state, observed, grad_norm, member["clip_norm"])
    counters["alive"] &= survives
    applied = state.alive & finite
    condition = bool(applied) if host_sync or (optimizer and not optimizer.can_skip) else applied
    rate_factor = model.settings.schedule.at(counters["updates"], member["warmup_steps"])
    if observe:
        metrics["train/lr"] = times(_peak_rate(member["lr"], optimizer), rate_factor)
        metrics |= captured(observed.activations, grads, unscale) if network.recorder else {}

    planned = _PlannedUpdate(grads, factor, rate_factor, condition)
    if optimizer is None:
        metrics |= _apply_rules(model, state, hyperparameters, planned)
    elif condition is not False:
        _apply_optimizer(model, state, optimizer, planned, closure)

    if model.settings.ema and condition is not False:
        together = bool(optimizer and optimizer.in_place and not model.starts)
        _average(state, 1 - model.settings.ema, condition, together)
    if observed.readings:
        commit(state.history, network.next_history(state.history, observed.amaxes()), condition)
    counters["steps"] += state.alive
    # Only a dynamic loss scale skips steps. Without one, a count on the host can stay there, and the schedule with it.
    counters["updates"] += applied if scaling.dynamic or isinstance(counters["updates"], Tensor) else 1
    if scaling.dynamic:
        commit(state.loss_scale, scaling.after(state.loss_scale, torch.as_tensor(finite)), state.alive)
        metrics["train/skipped_steps"] = counters["steps"] - counters["updates"]
    return metrics


def _peak_rate(initial: Number, optimizer: ScheduledOptimizer | None) -> Number:
    """A scheduler may have changed that of a member's own optimizer."""
    if optimizer is None:
        return initial
    return torch.full_like(initial, optimizer.peak_rate) if isinstance(initial, Tensor) else optimizer.peak_rate


def _average(state: State, share: float, condition: Tensor | bool, together: bool) -> None:
    """Move the weights' moving average. All tensors `together` take fewer kernels and more memory, and no vmap."""
    averages = list(state.average.values())
    weights = (unpack(state.weights[name]) for name in state.average)
    if not together:
        for average, weight in zip(averages, weights, strict=True):
            commit(average, average.lerp(weight, share), condition)
    elif isinstance(condition, Tensor):
        steps = torch._foreach_mul(torch._foreach_sub(list(weights), averages), condition * share)
        torch._foreach_add_(averages, steps)
    else:
        torch._foreach_lerp_(averages, list(weights), share)


class _PlannedUpdate(NamedTuple):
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


def _apply_optimizer(
    model: FunctionalModel,
    state: State,
    optimizer: ScheduledOptimizer,
    planned: _PlannedUpdate,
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


def _apply_rules(
    model: FunctionalModel, state: State, hyperparameters: Hyperparameters, planned: _PlannedUpdate
) -> dict[str, Tensor]:
    """Update by the pure rules of `optim/rules.py`. Gives LAMB's statistics."""
    statistics: dict[str, Tensor] = {}
    updates = _updates(model, state, hyperparameters, planned)
    shares_amaxes = model.shard_group.size > 1 and model.network.precision.level  # which then travel together
    for taken in [dict(updates)] if shares_amaxes else (dict([one]) for one in updates):
        _take(state, taken, planned.condition, model.shard_group)
        statistics |= {f"lamb/{name}/{key}": of for name, new in taken.items() for key, of in new.statistics.items()}
    return statistics


def _updates(
    model: FunctionalModel, state: State, hyperparameters: Hyperparameters, planned: _PlannedUpdate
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
