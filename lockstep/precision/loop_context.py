"""The context of a model in a user's own loop, where no engine moves the delayed scales or counts the steps.

It hears of the optimizers, which it is never given, through hooks. Every trainer saves and loads its optimizer's
`state_dict`, so the step count and the scales travel in that. The model's own must go on fitting the plain model.
"""

import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from lockstep.core.errors import UserError
from lockstep.core.torch_private import after_backward, is_in_backward, is_in_transform
from lockstep.core.world import World
from lockstep.precision.arithmetic import READINGS
from lockstep.precision.context import Clock, QuantizerContext
from lockstep.precision.delayed import History, delayed_ranges
from lockstep.precision.functions import Listener
from lockstep.precision.layer import QuantizedLayer
from lockstep.precision.policy import Precision
from lockstep.precision.recipes import ROLES, WEIGHT, first_steps
from lockstep.precision.stochastic import layer_key, pass_key, rounding_seed

_HOST = torch.device("cpu")
# In the first parameter group, which torch's distributed checkpoints keep, unlike further entries beside the groups.
ENTRY = "lockstep"


class LoopContext(QuantizerContext):
    """A step is the backward passes up to a `step()` of the model's optimizer or, if it has none, one backward pass.

    Tensors here are replaced and never changed, since a graph that waits for its backward pass may hold them.
    """

    def __init__(self, model: nn.Module, precision: Precision, seed: int) -> None:
        super().__init__(Clock(first_steps(precision.rules)))
        self.health: dict[int, list[Tensor]] | None = None  # each layer's full readings, while they are wanted
        self.needs_steps = precision.stochastic or len(self.clock.first_steps) > 1  # scales can do without
        self.counts_steps = self.needs_steps or precision.delayed
        self.model = model
        self._slots: list[_LoopSlot] = []
        self._window = precision.window
        self._history_steps = precision.window.steps if precision.delayed else 0
        self._seed = rounding_seed(seed, _HOST)
        self._steps = 0
        self._passes = 0  # in this step
        self._amaxes: Tensor | None = None  # of those passes
        self._backward_has_run = False  # since the last pass ended
        self._sees_backward = False  # which it cannot under torch.func, or if compiled code skips the probes
        self._stepped_in_backward = False  # of that pass
        self._has_optimizer = False  # one that holds the model's parameters
        self._counted_by: int | None = None  # the id of the optimizer that ended the last step
        self._by_hand = False  # whether the loop updates without an optimizer

    def slot(self, layer: int) -> "_LoopSlot":
        self._slots.append(_LoopSlot(self, layer))
        return self._slots[-1]

    def start(self, rows: Sequence[QuantizedLayer], as_stored: Callable[[int], "LoopContext | None"]) -> None:
        """`as_stored` converts the model anew if that gives it a stored `layout`, and returns its new context."""
        self._ranges = delayed_ranges([layer.recipes for layer in rows], _HOST)
        self._history = History.start(len(rows), self._history_steps, _HOST)
        self._layout = self.layout([layer.name for layer in rows])
        self._as_stored = as_stored
        self._refresh()
        if self.counts_steps:
            watch_optimizers(self)

    def layout(self, names: Sequence[str]) -> int:
        return zlib.crc32(repr([self._history_steps, *names]).encode())

    def note_backward(self) -> None:
        self._backward_has_run = self._sees_backward = True

    def end_pass(self) -> None:
        """Close a backward pass that has run. The next forward pass does so: reentrant checkpointing nests several."""
        if not self._backward_has_run:
            return
        self._backward_has_run = False
        with torch.inference_mode(False):
            amaxes = torch.stack([slot.take_amaxes(self._ranges) for slot in self._slots])
            amaxes = torch.where(amaxes.isfinite().all(), amaxes, 0)  # a loss scaler will skip that step
            if self._amaxes is not None and not self._has_optimizer and self._is_updated(self._amaxes, amaxes):
                self._by_hand = True
                self._end_step()
            self._amaxes = amaxes if self._amaxes is None else self._amaxes.to(amaxes.device).maximum(amaxes)
            self._passes += 1
            if self._by_hand or self._stepped_in_backward:
                self._end_step()
            self._refresh()

    def _is_updated(self, before: Tensor, now: Tensor) -> bool:
        """Whether the loop has updated the weights between two passes, or can only be updating something else."""
        before = before[:, WEIGHT].to(now.device)
        now = now[:, WEIGHT]
        is_frozen = not any(weight.requires_grad for weight in self.model.parameters())
        return is_frozen or bool(((before != now) & (before > 0) & (now > 0)).any())

    def after_step(self, optimizer: Optimizer) -> None:
        """Another optimizer counts only until the model's own is seen: it may hold master copies of the weights."""
        has_passes = self._backward_has_run or self._passes > 0
        if self._stepped_in_backward or (self._has_optimizer and self._sees_backward and not has_passes):
            return  # a further optimizer of the same iteration
        is_own = self._first_own(optimizer) is not None
        if self._has_optimizer and not is_own:
            return
        self._check_resumed(optimizer)
        self._has_optimizer = is_own
        if is_in_backward():  # each parameter may have an optimizer, which steps as soon as its gradient is there
            self._stepped_in_backward = is_own
            self._by_hand = self._by_hand and not is_own
        elif has_passes or (is_own and self._ends_an_unseen_step(optimizer)):
            self._counted_by = id(optimizer)
            self._by_hand = False
            self.end_pass()
            if not has_passes:
                self._amaxes = torch.zeros_like(self._ranges)
            if getattr(optimizer, "found_inf", False):  # a fused optimizer is called even to skip a step
                self._amaxes = None
            self._end_step()
            self._refresh()

    def _ends_an_unseen_step(self, optimizer: Optimizer) -> bool:
        """One optimizer counts for all. A step on zeros only sets up its state, for a distributed checkpoint."""
        grads = (weight.grad for weight in _parameters(optimizer) if weight.grad is not None)
        return not self._sees_backward and self._counted_by in (None, id(optimizer)) and any(map(Tensor.any, grads))

    def _end_step(self) -> None:
        if self._amaxes is not None:
            if self._history_steps:
                self._history = self._history.after(self._amaxes.to(self._ranges.device), self._ranges, self._window)
            self._steps += 1
        self._amaxes = None
        self._passes = 0
        self._stepped_in_backward = False

    @torch.inference_mode(False)
    def _refresh(self) -> None:
        """Give the layers what the next pass needs, on the device that the model is on by now."""
        device = next((weight.device for weight in self.model.parameters()), _HOST)
        device = _HOST if device.type == "meta" else device
        self._history = History(*(tensor.to(device) for tensor in self._history))
        self._ranges = self._ranges.to(device)
        self._seed = self._seed.to(device)
        key = pass_key(self._seed, self._steps, self._passes, World.current())
        keys = layer_key(key, torch.arange(len(self._slots), device=device))
        for slot, scales, own_key in zip(self._slots, self._history.scales, keys, strict=True):
            slot.load(scales, own_key)
        self.clock.enter(self._steps + 1)

    def state_dict(self) -> dict[str, Tensor]:
        self.end_pass()
        counters = {"steps": torch.tensor(self._steps), "by_hand": torch.tensor(self._by_hand)}
        return self._history._asdict() | {"seed": self._seed} | counters

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.end_pass()
        self._end_step()
        self._history = History(state["scales"].clone(), state["amaxes"].clone())
        self._seed = state["seed"].clone()
        self._steps = int(state["steps"])
        self._by_hand = bool(state["by_hand"])
        self._refresh()

    def entries_for(self, optimizer: Optimizer) -> dict[str, Any]:
        if self._first_own(optimizer) is None and self._counted_by != id(optimizer):
            return {}
        return {self._entry_name(optimizer): self.state_dict() | {"layout": self._layout}}

    def resume(self, optimizer: Optimizer, entries: dict[str, Any]) -> None:
        """With other layers than then, the count and the seed go on, and the scales start anew."""
        name = self._entry_name(optimizer)
        for key, entry in entries.items():
            is_own = key == name or (key.startswith("layers") and name not in entries)
            if is_own and entry["layout"] != self._layout and (earlier := self._as_stored(entry["layout"])):
                earlier.resume(optimizer, entries)
                return
        if entry := entries.get(name):
            anew = History.start(len(self._slots), self._history_steps, _HOST)._asdict()
            self.load_state_dict(entry if entry["layout"] == self._layout else entry | anew)
            self._counted_by = id(optimizer)

    def _check_resumed(self, optimizer: Optimizer) -> None:
        entries = optimizer.param_groups[0].get(ENTRY)
        entry = entries and entries.get(self._entry_name(optimizer))
        if entry and int(entry["steps"]) > self._steps:
            raise UserError(
                f"The optimizer comes from step {int(entry['steps'])} of a quantised training, and the model is at "
                f"step {self._steps}. Call lockstep.quantize before optimizer.load_state_dict. To count from the "
                f"start, del optimizer.param_groups[0]['{ENTRY}'] after loading."
            )

    def _entry_name(self, optimizer: Optimizer) -> str:
        """One that tells this model from others under the same optimizer, in any process."""
        first = self._first_own(optimizer)
        return f"layers {self._layout}" if first is None else f"parameter {first}"

    def _first_own(self, optimizer: Optimizer) -> int | None:
        own = set(map(id, self.model.parameters()))
        return next((number for number, weight in enumerate(_parameters(optimizer)) if id(weight) in own), None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.counts_steps:
            watch_optimizers(self)


class _LoopSlot:
    def __init__(self, context: LoopContext, layer: int) -> None:
        self._context = context
        self._layer = layer
        self._amaxes: Tensor | None = None  # by role, in the running pass
        self._probe = torch.empty(0, device="meta")  # until `load` knows the device

    def load(self, scales: Tensor, key: Tensor) -> None:
        self.scales = scales
        self.key = key
        if self._probe.device != scales.device:
            self._new_probe()

    def _new_probe(self) -> None:
        self._probe = self.scales.new_zeros(len(ROLES), 1).requires_grad_()
        self._probe.register_post_accumulate_grad_hook(self._listen_to_compiled)

    def probe(self, is_differentiated: bool) -> tuple[Tensor | None, Listener | None]:
        context = self._context
        counts = context.counts_steps and torch.is_grad_enabled()
        if torch.compiler.is_compiling():  # the amaxes of several calls add up, which errs towards a smaller scale
            return self._probe if counts else None, None
        if is_in_transform():
            if context.needs_steps:
                warnings.warn("Under torch.func, only an optimizer's step() moves rounding and rules on.", stacklevel=1)
            return None, None
        if not is_in_backward():
            context.end_pass()
        if context.health is None and not counts:
            return None, None
        probe = self.scales.new_zeros(len(ROLES), 1 if context.health is None else len(READINGS))
        return probe, self._listen

    def _listen(self, readings: Tensor) -> None:
        context = self._context
        readings = readings.detach()
        if context.health is not None:
            context.health.setdefault(self._layer, []).append(readings)
        if context.counts_steps and (is_in_backward() or torch.is_grad_enabled()):
            self._amaxes = readings[:, 0] if self._amaxes is None else self._amaxes.maximum(readings[:, 0])
            if is_in_backward():
                context.note_backward()

    def _listen_to_compiled(self, probe: Tensor) -> None:
        assert probe.grad is not None
        self._listen(probe.grad)
        probe.grad = None
        after_backward(self._context.end_pass)  # which a compiled forward pass cannot do

    def take_amaxes(self, like: Tensor) -> Tensor:
        amaxes = like.new_zeros(len(ROLES)) if self._amaxes is None else self._amaxes.to(like.device)
        self._amaxes = None
        return amaxes

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_probe": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._new_probe()  # a copy of a tensor has no hooks


def _parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


@contextmanager
def steps_preserved() -> Iterator[None]:
    """Undo what the passes and steps in this block do to the counts and the scales of all quantised models."""
    saved = [(part, dict(vars(part))) for context in watchers for part in (context, context.clock, *context._slots)]
    try:
        yield
    finally:
        for part, attributes in saved:
            vars(part).update(attributes)


watchers: WeakSet[LoopContext] = WeakSet()


def watch_optimizers(watcher: LoopContext) -> None:
    watchers.add(watcher)
    _install()


@cache
def _install() -> None:
    """torch has a hook for the steps of all optimizers, and none for their states."""
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))
    for name, wrap in (("state_dict", _saving), ("load_state_dict", _loading)):
        method = getattr(Optimizer, name)
        setattr(Optimizer, name, wraps(method)(wrap(method)))


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for watcher in list(watchers):
        watcher.after_step(optimizer)
    optimizer.param_groups[0].pop(ENTRY, None)


def _saving(state_dict: Callable[[Optimizer], dict[str, Any]]) -> Callable[..., Any]:
    def with_entries(self: Optimizer) -> dict[str, Any]:
        state = state_dict(self)
        if entries := {key: entry for each in list(watchers) for key, entry in each.entries_for(self).items()}:
            state["param_groups"][0][ENTRY] = entries
        return state

    return with_entries


def _loading(load_state_dict: Callable[[Optimizer, dict[str, Any]], None]) -> Callable[..., Any]:
    def with_entries(self: Optimizer, state_dict: dict[str, Any]) -> None:
        load_state_dict(self, state_dict)
        if entries := self.param_groups[0].get(ENTRY):
            for watcher in list(watchers):
                watcher.resume(self, entries)

    return with_entries
