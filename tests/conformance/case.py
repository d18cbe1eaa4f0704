"""What the zoo says about each of its models, and the samples that they train on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

CLASSES = 3
WIDTH = 6
LENGTH = 5
VOCABULARY = 12  # token 0 pads


def vector():
    return torch.randn(WIDTH)


def double_vector():
    return torch.randn(WIDTH, dtype=torch.float64)


def sequence():
    return torch.randn(LENGTH, WIDTH)


def image(size=6):
    return torch.randn(3, size, size)


def tokens():
    return torch.randint(1, VOCABULARY, (LENGTH,)) * (torch.arange(LENGTH) < torch.randint(2, LENGTH + 1, ()))


def sgd(model):
    """Momentum and weight decay move a parameter that is given a zero gradient in place of none."""
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.05)


def adamw(model):
    """Counts each parameter's own steps. The default `eps` would turn the rounding of a zero gradient into a step."""
    return torch.optim.AdamW(model.parameters(), lr=0.03, eps=1e-3, weight_decay=0.1)


def call(model, inputs):
    return model(inputs)


@dataclass(frozen=True)
class Case:
    model: Callable[[], nn.Module]
    sample: Callable[[], Any] = vector  # draws the inputs of one
    in_turn: str | None = None  # part of the reason why the members of an ensemble take turns; None if it is vmapped
    by_rank: bool = False  # it has batch statistics or draws, so that two halves do not add up to the whole batch
    optimizer: Callable[[nn.Module], torch.optim.Optimizer] = sgd
    output: int | str | None = None
    steps: int = 4
    slow: bool = False

    # What the author of a plain loop would know about the model.
    logits: Callable[[nn.Module, Any], torch.Tensor] = call
    dry_run: bool = False
    kept_in_eval: str | None = None
