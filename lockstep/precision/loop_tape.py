"""The tape of a model in a user's own loop, where no engine moves the delayed scales or counts the steps."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from lockstep.core.shortcuts import after_backward
from lockstep.core.world import World
from lockstep.precision.arithmetic import READINGS
from lockstep.precision.delayed import History, delayed_ranges
from lockstep.precision.functions import Listener
from lockstep.precision.layer import QuantizedLayer
from lockstep.precision.policy import Precision
from lockstep.precision.recipes import ROLES, WEIGHT, first_steps
from lockstep.precision.stochastic import pass_key, rounding_seed
from lockstep.precision.tape import Clock, Operands, Tape

_HOST = torch.device("cpu")
_waiting: WeakSet["LoopTape"] = WeakSet()  # those that have seen a backward pass since the last optimizer step


class LoopTape(Tape):
    """A step is the backward passes up to a `step()` of any torch optimizer.

    In a loop that updates the weights by hand, it is one backward pass. Tensors here are replaced and never changed,
    since a graph that waits for its backward pass may hold them.
    """

    def __init__(self, precision: Precision, seed: int) -> None:
        super().__init__(Clock(first_steps(precision.rules)))
        self.health: dict[int, list[Tensor]] | None = None  # each layer's full readings, while they are wanted
        self._has_state = precision.delayed or precision.stochastic or len(self.clock.first_steps) > 1
        self._window = precision.window
        self._history_steps = precision.window.steps if precision.delayed else 0
        self._seed = rounding_seed(seed, _HOST)
        self._steps = 0
        self._passes = 0  # in this step
        self._by_hand: bool | None = None  # whether the loop updates the weights without an optimizer, once known
        self._pass: dict[int, Tensor] = {}  # the amaxes of the running backward pass, by layer
        self._step: Tensor | None = None  # those of this step's earlier passes

    def start(self, layers: Sequence[QuantizedLayer]) -> None:
        self._module = layers[0].module  # whose device the state follows
        self._ranges = delayed_ranges([layer.recipes for layer in layers], _HOST)
        self._history = History.start(len(layers), self._history_steps, _HOST)
        self._refresh()

    def probe(self, layer: int) -> tuple[Tensor | None, Listener | None]:
        if self.health is not None:
            return self.operands.scales.new_zeros(len(ROLES), len(READINGS)), partial(self._listen, layer)
        if not (self._has_state and torch.is_grad_enabled()):
            return None, None
        if torch.compiler.is_compiling():  # the amaxes of several calls add up, which errs towards a smaller scale
            return self.operands.probe[layer, 0], None
        return self.operands.probe.detach()[layer, 0], partial(self._listen, layer)

    def _listen(self, layer: int, readings: Tensor) -> None:
        readings = readings.detach()
        if self.health is not None:
            self.health.setdefault(layer, []).append(readings)
        if self._has_state:
            after_backward(self._end_pass)
            self._pass[layer] = readings[:, 0].maximum(self._pass.get(layer, readings[:, 0]))

    def _listen_to_compiled(self, probe: Tensor) -> None:
        after_backward(self._end_pass)
        own = dict(enumerate(probe.grad[:, 0, :, 0]))  # type: ignore[index]
        self._pass |= {layer: amax.maximum(self._pass.get(layer, amax)) for layer, amax in own.items()}
        probe.grad = None

    def _end_pass(self) -> None:
        if not self._pass:
            return
        scales = self._history.scales
        rows = [self._pass.pop(layer, blank).to(scales.device) for layer, blank in enumerate(torch.zeros_like(scales))]
        amaxes = torch.stack(rows)
        amaxes = torch.where(amaxes.isfinite().all(), amaxes, 0)  # a loss scaler will skip that step
        if self._by_hand is None and self._step is not None and _weights_differ(self._step, amaxes):
            self._by_hand = True
            self._end_step()
        self._step = amaxes if self._step is None else self._step.to(amaxes.device).maximum(amaxes)
        self._passes += 1
        if self._by_hand:
            self._end_step()
        else:
            self._refresh()
        _watch_optimizers()
        _waiting.add(self)

    def after_optimizer_step(self) -> None:
        self._by_hand = False
        self._end_step()

    def _end_step(self) -> None:
        if self._step is None:
            return
        if self._history_steps:
            self._history = self._history.after(self._step.to(self._ranges.device), self._ranges, self._window)
        self._step = None
        self._steps += 1
        self._passes = 0
        self._refresh()

    @torch.inference_mode(False)
    def _refresh(self) -> None:
        device = next(self._module.parameters()).device
        device = _HOST if device.type == "meta" else device
        self._history = History(*(tensor.to(device) for tensor in self._history))
        self._ranges = self._ranges.to(device)
        self._seed = self._seed.to(device)
        probe = self._history.scales.new_zeros(len(self._ranges), 1, len(ROLES), 1).requires_grad_()
        probe.register_post_accumulate_grad_hook(self._listen_to_compiled)
        key = pass_key(self._seed, self._steps, self._passes, World.current())
        self.operands = Operands(self._history.scales, probe, key=key)
        self.clock.enter(self._steps + 1)

    def state_dict(self) -> dict[str, Tensor]:
        return self._history._asdict() | {"seed": self._seed, "steps": torch.tensor(self._steps)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._history = History(state["scales"].clone(), state["amaxes"].clone())
        self._seed = state["seed"].clone()
        self._steps = int(state["steps"])
        self._step = None
        self._passes = 0
        self._refresh()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"operands": self.operands._replace(probe=self.operands.probe.detach())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of a tensor has no hooks."""
        vars(self).update(state)
        self.operands.probe.requires_grad_().register_post_accumulate_grad_hook(self._listen_to_compiled)


def _weights_differ(before: Tensor, now: Tensor) -> bool:
    before, now = before[:, WEIGHT].to(now.device), now[:, WEIGHT]
    return bool(((before != now) & (before > 0) & (now > 0)).any())


@cache
def _watch_optimizers() -> None:
    def after_step(*_: Any) -> None:
        while _waiting:
            _waiting.pop().after_optimizer_step()

    register_optimizer_step_post_hook(torch.compiler.disable(after_step))
