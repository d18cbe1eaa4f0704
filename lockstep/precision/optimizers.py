"""How the quantised models of a process hear of their optimizers, which they are never given.

Every trainer saves and loads its optimizer's `state_dict`, so the step count and the scales travel in that. The model's
own `state_dict` must go on fitting the plain model.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

# In the first parameter group, which torch's distributed checkpoints keep, unlike further entries beside the groups.
ENTRY = "lockstep"


class Watcher(Protocol):
    def after_step(self, optimizer: Optimizer) -> None: ...

    def entries_for(self, optimizer: Optimizer) -> dict[str, Any]:
        """What to save with this optimizer."""

    def resume(self, optimizer: Optimizer, entries: dict[str, Any]) -> None:
        """Take its own from the entries that this optimizer has loaded."""


watchers: WeakSet[Watcher] = WeakSet()


def watch_optimizers(watcher: Watcher) -> None:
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
