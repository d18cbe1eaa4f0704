"""One model, trained as plain PyTorch: its own module, `.grad`, and one optimizer."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lockstep.core.batch import Batch, BatchShard, Inputs
from lockstep.core.torch_private import host_norm
from lockstep.core.trees import named_leaves, select, tree_map, under
from lockstep.core.world import World
from lockstep.engines.data_parallel import DataParallel
from lockstep.engines.diagnosis import first_nonfinite, health
from lockstep.engines.engine import Predict, load_model_state, model_state, one_member
from lockstep.engines.seeding import StepSeeds
from lockstep.engines.state import State, commit, restore
from lockstep.engines.step import (
    Decision,
    Limits,
    MicroBatch,
    Observed,
    StepSettings,
    accumulate,
    captured,
    decide,
    forward_backward,
    times,
)
from lockstep.modules.attributes import ExtraState
from lockstep.modules.tensors import fit_buffers, named_tensors, preserved, stored_state_dict, swapped
from lockstep.optim.scheduled import ScheduledOptimizer
from lockstep.precision.arithmetic import READINGS
from lockstep.precision.network import Network
from lockstep.precision.stochastic import pass_key, rounding_seed
from lockstep.precision.tape import Operands

_HOST = torch.device("cpu")


class PlainEngine:
    """The reference engine: `loss.backward()`, then `optimizer.step()`, on the model's own parameters."""

    def __init__(
        self,
        network: Network,
        optimizer: ScheduledOptimizer,
        settings: StepSettings,
        limits: Limits,
        seeds: StepSeeds,
        parallel: DataParallel | None = None,
    ) -> None:
        self._network = network
        self._optimizer = optimizer
        self._settings = settings
        self._limits = limits
        self._seeds = seeds
        self._parallel = parallel
        self._parameters = optimizer.parameters
        self._extra_state = ExtraState(network.model)
        self._needs_closure = optimizer.needs_closure
        self._scaling = network.precision.loss_scaling
        self._history = network.new_history()
        self._operands = Operands(self._history.scales, network.probe(int(network.precision.delayed)))
        self._rounding_seed = rounding_seed(seeds.seed, network.device)
        self._average = {name: self._parameters[name].detach().clone() for name in network.shapes if settings.ema}
        self._on_cpu = network.device.type == "cpu"
        optimizer.fuse()
        # The host decides whether to step, unless that would make it wait for a device whose optimizer can skip.
        self._host_sync = self._on_cpu or not optimizer.can_skip
        self._device_skips = self._scaling.dynamic and not self._host_sync  # then only it knows the scale and the rate
        self._loss_scale = self._scaling.start(network.device if self._device_skips else _HOST)
        self._alive: Any = True  # a tensor where the device decides, and so is `_steps`
        self._steps: Any = 0
        self._updates: Any = 0

    def step(self, batch: Batch, step: int, observe: bool = False) -> dict[str, Tensor]:
        if self._alive is False:
            return {"train/loss": torch.full((1,), math.nan)} if observe else {}
        passes = partial(self._passes, *batch.member(0), batch.shard, step)
        metrics = {}
        if observe and self._network.layers and self._settings.health_is_due(step):
            with preserved(self._network.model, parameters=True):
                operands = self._operands._replace(probe=self._network.probe(len(READINGS)))
                metrics = health(self._network, passes(operands, None).readings)
        train = partial(passes, self._operands, self._parallel)
        metrics = self._update(train(), train, observe) | metrics
        return one_member(metrics) if observe else {}

    def _passes(
        self,
        inputs: Inputs,
        targets: Tensor,
        shard: BatchShard,
        step: int,
        operands: Operands,
        parallel: DataParallel | None,
    ) -> Observed:
        """Leave in `.grad` the gradients times the loss scale and the count: without `parallel`, only this rank's."""
        network = self._network
        self._seeds.enter(step)
        if network.precision.overflowed:
            network.precision.overflowed()  # lowers the flag that evaluation or the last update may have raised
        for weight in self._parameters.values():
            weight.grad = None
        scale = self._loss_scale.value if self._device_skips else self._loss_scale.value.item()

        def differentiate(part: MicroBatch) -> Observed:
            own = operands
            if network.stochastic:
                own = operands._replace(key=pass_key(self._rounding_seed, step - 1, part.number, shard.world))
            arguments = (network, self._settings.task, part.inputs, part.targets, own, times(scale, part.share))
            if not parallel:
                return forward_backward(*arguments)
            with parallel.micro_batch(part.number == 0, part.is_last):
                return forward_backward(*arguments, parallel.forward)

        observed = accumulate(differentiate, inputs, targets, shard, self._settings.micro_batch, bool(network.recorder))
        return parallel.finish(observed, shard) if parallel else observed

    def _update(self, observed: Observed, train: Callable[[], Observed], observe: bool) -> dict[str, Tensor]:
        decision = self._decide(observed)
        rate_factor = self._rate_factor()
        metrics = decision.metrics
        if observe:
            metrics["train/lr"] = self._optimizer.peak_rate * rate_factor
            if self._network.recorder:
                metrics |= captured(observed, tree_map(Tensor.to_dense, self._gradients()), decision)
        self._alive = decision.alive
        self._steps = self._steps + self._alive
        applied = self._alive & decision.finite
        if applied is not False:
            self._multiply_gradients(decision.factor)
            closure = self._closure(metrics["train/loss"], train) if self._needs_closure else None
            self._optimizer.step(rate_factor, closure, skip=None if self._host_sync else ~applied)
            self._updates = self._updates + (applied if self._device_skips else 1)
            self._follow(observed, applied)
        if self._scaling.dynamic:
            after = self._scaling.after(self._loss_scale, torch.as_tensor(decision.finite))
            commit(self._loss_scale, after, self._alive)
            metrics["train/skipped_steps"] = self._steps - self._updates
        if not observe:
            return {}
        metrics |= self._optimizer.statistics()
        return {name: torch.as_tensor(value, device=self._network.device) for name, value in metrics.items()}

    def _rate_factor(self) -> Tensor | float:
        schedule = self._settings.schedule
        warmup_steps = self._limits.warmup_steps
        if schedule.is_constant or not isinstance(self._updates, Tensor):
            return schedule.host_factor(self._updates, warmup_steps)
        done = self._updates.double()
        return schedule.factor(done, torch.full_like(done, warmup_steps)).float()

    def _gradients(self) -> dict[str, Tensor]:
        return {name: weight.grad for name, weight in self._parameters.items() if weight.grad is not None}

    def _decide(self, observed: Observed) -> Decision:
        values = []
        for weight in self._parameters.values():
            grad = weight.grad
            if grad is not None and grad.is_sparse and self._optimizer.groups is not None:
                # torch's Adam takes no sparse gradient, and these optimizers treat zeros the same.
                grad = weight.grad = grad.to_dense()
            if grad is not None:
                values.append(grad.coalesce().values() if grad.is_sparse else grad)
        norm: Any = host_norm(values) if self._on_cpu else torch.nn.utils.get_total_norm(values)
        if self._host_sync:
            norm = float(norm)
        overflowed = self._network.precision.overflowed
        if overflowed and World.current().any(overflowed()):
            norm = norm + math.inf
        task = self._settings.task
        return decide(observed, norm, self._alive, task, self._scaling, self._loss_scale, self._limits.clip_norm)

    def _multiply_gradients(self, factor: Any) -> None:
        if (isinstance(factor, Tensor) or factor != 1) and (grads := list(self._gradients().values())):
            torch._foreach_mul_(grads, factor)

    def _closure(self, first_loss: float, train: Callable[[], Observed]) -> Callable[[], Tensor]:
        """Make a closure for an optimizer such as LBFGS. Its first call reuses the gradients at hand."""
        waiting = [first_loss]

        def closure() -> Tensor:
            if waiting:
                return torch.tensor(waiting.pop())
            with torch.enable_grad():
                decision = self._decide(train())
            self._multiply_gradients(decision.factor)
            return torch.tensor(decision.metrics["train/loss"])

        return closure

    def _follow(self, observed: Observed, applied: Tensor | bool) -> None:
        """After an update, move the weights' moving average and the delayed FP8 scales."""
        if ema := self._settings.ema:
            weights = [self._parameters[name].detach() for name in self._average]
            averages = list(self._average.values())
            if isinstance(applied, Tensor):
                torch._foreach_add_(
                    averages, torch._foreach_mul(torch._foreach_sub(weights, averages), applied * (1 - ema))
                )
            else:
                torch._foreach_lerp_(averages, weights, 1 - ema)
        if observed.readings:
            commit(self._history, self._network.next_history(self._history, observed.amaxes()), applied)

    def _scored_weights(self) -> dict[str, Tensor]:
        return self._average or self._optimizer.evaluation_weights()

    def predictor(self) -> Predict:
        weights = self._scored_weights()
        operands = self._operands._replace(probe=self._network.probe(0))

        def predict(inputs: Inputs) -> Tensor:
            with preserved(self._network.model), swapped(self._parameters, weights), self._network.evaluating():
                return self._network(inputs, operands)[None]

        return predict

    def diverged_at(self) -> Tensor:
        if self._alive is True:  # `Ensemble` asks in every step
            return torch.zeros(1, dtype=torch.int64, device=self._network.device)
        return self._state().diverged_at()[None]

    def find_nonfinite(self, member: int, batch: Batch, step: int) -> str | None:
        def replay() -> tuple[Tensor, dict[str, Tensor]]:
            return self._passes(*batch.member(0), batch.shard, step, self._operands, None).loss, self._gradients()

        return first_nonfinite(self._network, self._parameters, replay)

    def _check_ranks(self) -> None:
        if self._parallel and not self._network.recorder:  # parity judges each rank itself
            self._parallel.check_in_step()

    def weights(self) -> dict[str, Tensor]:
        self._check_ranks()
        with swapped(self._parameters, self._scored_weights()):
            return one_member(stored_state_dict(self._network.model))

    def _state(self) -> State:
        tensors = named_tensors(self._network.model)
        weights: dict[str, Any] = {name: tensors.pop(name) for name in self._network.shapes}
        updates = self._updates if self._scaling.dynamic else self._steps  # only a dynamic loss scale skips steps
        counters = (torch.as_tensor(value).to(self._network.device) for value in (self._steps, updates, self._alive))
        steps, updates, alive = counters
        scales = (self._history, self._loss_scale)
        return State(weights, {}, tensors, {}, {}, self._average, *scales, steps, updates, alive, self._rounding_seed)

    def state(self) -> dict[str, Tensor]:
        self._check_ranks()
        state = {name: tensor.to_dense() for name, tensor in named_leaves(self._state()).items()}
        return one_member(state | model_state(self._extra_state) | self._optimizer.state())

    def load(self, state: dict[str, Tensor]) -> None:
        own = select(state, 0)
        fit_buffers(self._network.model, under("buffers/", own), self._network.device)
        restore(self._state(), state, 0)
        self._steps = int(own["steps"])
        self._updates = int(own["updates"])
        self._alive = bool(own["alive"])
        self._optimizer.load(own)
        load_model_state(self._network.model, own, self._network.device)
