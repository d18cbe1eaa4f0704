"""How a model is called: the arguments that one row of inputs holds, and the output that counts.

Workers import this under Python 3.8 and torch 2.0.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.errors import UserError


@dataclass(frozen=True)
class Signature:
    """A model of several arguments gets them side by side in one float tensor, which every engine can carry."""

    arguments: tuple[tuple[tuple[int, ...], str], ...] = ()  # each one's shape for a sample, and its dtype
    output: int | str | None = None  # None is the only output, or the last of several

    def call(self, model: nn.Module, inputs: Tensor) -> Tensor:
        return pick(model(*self._unpack(inputs)), self.output)

    def _unpack(self, inputs: Tensor) -> list[Tensor]:
        if not self.arguments:
            return [inputs]
        parts = inputs.flatten(1).split([math.prod(shape) for shape, _ in self.arguments], 1)
        return [
            parts[index].reshape(len(inputs), *shape).to(getattr(torch, dtype))
            for index, (shape, dtype) in enumerate(self.arguments)
        ]


def pick(outputs: Any, choice: int | str | None) -> Tensor:
    if isinstance(outputs, Tensor) and choice is None:
        return outputs
    offered: dict[Any, Any] = {}
    if isinstance(outputs, Mapping):
        offered = dict(outputs)
    elif isinstance(outputs, (tuple, list)):
        offered = dict(enumerate(outputs))
        choice = len(outputs) - 1 if choice in (None, -1) else choice
    if isinstance(offered.get(choice), Tensor):
        return offered[choice]
    tensors = [key for key, value in offered.items() if isinstance(value, Tensor)]
    has = f"Choose one of {tensors} with model.output" if tensors else "It must return a tensor, with model.output=null"
    raise UserError(f"The model returns a {type(outputs).__name__}, which has no tensor at {choice!r}. {has}.")
