"""FSDP2 and ZeRO pair up the ranks' messages by their order. Ranks that call different layers would mix them up."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import nn

from lockstep.core.errors import UserError
from lockstep.core.world import World

_PRIME = 2**31 - 1


class CallOrder:
    """Compares the calls of the layers that have parameters: before each `gathering` one, and whenever it is asked."""

    def __init__(self, model: nn.Module, gathering: Collection[nn.Module], world: World) -> None:
        self._world = world
        self._calls: list[int] = []
        for number, module in enumerate(model.modules(), 1):
            if world.size > 1 and (module in gathering or any(True for _ in module.parameters(recurse=False))):
                module.register_forward_pre_hook(partial(self._note, number, module in gathering), prepend=True)

    def _note(self, number: int, gathers: bool, _module: nn.Module, _inputs: Any) -> None:
        if gathers or torch.is_grad_enabled():  # any other call leads to no message
            self._calls.append(number)
        if gathers:
            self.check()

    def check(self) -> None:
        digest = float(hash(tuple(self._calls)) % _PRIME)
        self._calls.clear()
        highest, minus_lowest = self._world.max(torch.tensor([digest, -digest], dtype=torch.float64)).tolist()
        if highest != -minus_lowest:
            raise UserError(
                "The ranks have called different layers in one step, which FSDP2 and ZeRO cannot follow. "
                "Run the same command with engine=ddp."
            )
