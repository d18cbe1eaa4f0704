from contextlib import contextmanager
from typing import ClassVar
from weakref import WeakSet

import torch


class FP8GlobalStateManager:
    recipe = None  # while FP8 is on
    delayed: ClassVar = WeakSet()

    @classmethod
    def is_fp8_enabled(cls):
        return cls.recipe is not None


class DelayedState:
    def __init__(self, recipe, count, dtype):
        self.scale, self.amax_history = torch.ones(count), torch.zeros(recipe.amax_history_len, count)
        self.limit = torch.finfo(dtype).max / 2**recipe.margin

    def update(self):
        amax = self.amax_history.amax(0)
        self.scale.copy_(torch.where(amax > 0, self.limit / amax, self.scale))
        self.amax_history.copy_(self.amax_history.roll(-1, 0))
        self.amax_history[0] = 0


@contextmanager
def autocast(enabled=True, calibrating=False, recipe=None, amax_reduction_group=None):
    outer, FP8GlobalStateManager.recipe = FP8GlobalStateManager.recipe, recipe if enabled else None
    try:
        yield
    finally:
        FP8GlobalStateManager.recipe = outer
    if enabled and torch.is_grad_enabled():
        for module in FP8GlobalStateManager.delayed:
            module.fp8_meta["scaling_fwd"].update()
