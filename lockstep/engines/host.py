"""The ordinary update of one model on a CPU, where reading a number is free and every tensor operation costs.

It decides in Python and works in place. Whatever is not ordinary, such as an overflow, is left to `update`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from lockstep.engines.learner import Gradients, Learner
from lockstep.engines.state import State, commit
from lockstep.engines.update import move_scales, revealed, update
from lockstep.optim.in_place import apply_in_place, norm
from lockstep.optim.optimizer import Hyperparameters
from lockstep.optim.rules import Rates
from lockstep.optim.schedule import Schedule
from lockstep.precision.storage import unpack


def suits_the_host(learner: Learner) -> bool:
    return learner.device.type == "cpu" and not learner.precision.level and not learner.optimizer.foreign


class HostUpdate:
    def __init__(self, learner: Learner, state: State, hyperparameters: Hyperparameters) -> None:
        self._learner, self._state, self._hyperparameters = learner, state, hyperparameters
        self._names = list(state.weights)
        self._weights = [unpack(weight).detach() for weight in state.weights.values()]
        self._moments = [[unpack(moment[name]) for name in self._names] for moment in state.moments.values()]
        # Views through which Python reads and writes the state's numbers.
        self._alive, self._steps, self._updates = (t.numpy() for t in (state.alive, state.steps, state.updates))
        self._scale, self._clip_norm = state.loss_scale.value.numpy(), hyperparameters.clip_norm.item()
        steady = learner.optimizer.schedule == Schedule() and "square" not in state.moments
        self._steady_rates = self._rates() if steady else None

    def _rates(self) -> Rates:
        rates = self._learner.optimizer.rates(self._hyperparameters, self._state.updates)
        return Rates(*(None if rate is None else rate.item() for rate in rates))

    def __call__(self, gradients: Gradients, observe: bool) -> dict[str, Tensor]:
        learner, state, scale = self._learner, self._state, self._scale.item()
        optimizer, scaling = learner.optimizer, learner.precision.loss_scaling
        grads: list[Any] = [gradients.weights[name] for name in self._names]  # without a level, none is packed
        scaled_norm = math.hypot(*map(norm, grads))
        if not (self._alive and scaled_norm < 1e19 and math.isfinite(gradients.loss.item())):  # its square fits fp32
            return update(learner, state, self._hyperparameters, gradients, peek=True)

        seen = revealed(learner, state, gradients) if observe else {}
        grad_norm, rates = scaled_norm / scale, self._steady_rates or self._rates()
        if (factor := min(1.0, self._clip_norm / (grad_norm + 1e-6)) / scale) != 1:
            grads = list(torch._foreach_mul(grads, factor))
        statistics = apply_in_place(optimizer, self._weights, grads, self._moments, rates)
        if optimizer.ema:
            torch._foreach_lerp_(list(state.average.values()), self._weights, 1 - optimizer.ema)
        move_scales(learner, state, gradients, True)
        if scaling.dynamic:
            commit(state.loss_scale, scaling.after(state.loss_scale, state.alive), True)
        self._steps += 1
        self._updates += 1
        if not observe:
            return {}

        numbers = {"train/grad_norm": grad_norm, "train/lr": rates.lr}
        for name, own in zip(self._names, statistics, strict=False):
            numbers |= {f"lamb/{name}/{statistic}": value for statistic, value in own.items()}
        if scaling.dynamic:
            numbers["train/skipped_steps"] = (self._steps - self._updates).item()
        return seen | dict(zip(numbers, torch.tensor(list(numbers.values())).unbind(), strict=True))
