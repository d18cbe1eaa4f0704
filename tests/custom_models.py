"""Models as users write them."""

import math
import os
from pathlib import Path

import torch
from torch import nn


class Small(nn.Sequential):
    def __init__(self, input_shape, num_classes, width=3):
        super().__init__(
            nn.Flatten(), nn.Linear(math.prod(input_shape), width), nn.Tanh(), nn.Linear(width, num_classes)
        )


class Awkward(nn.Module):
    """A layer that is called twice, a tied weight, a frozen layer, an unused one, and attention's hidden layer."""

    def __init__(self, input_shape, num_classes):
        super().__init__()
        self.frozen = nn.Linear(math.prod(input_shape), 8).requires_grad_(False)
        self.twice, self.tied, self.unused = nn.Linear(8, 8, bias=False), nn.Linear(8, 8), nn.Linear(8, 8)
        self.tied.weight = self.twice.weight
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.head = nn.Linear(8, num_classes)

    def forward(self, x):
        x = self.tied(self.twice(3 * self.twice(self.frozen(x.flatten(1))).relu_())).view(-1, 2, 4)
        return self.head(self.attention(x, x, x)[0].flatten(1))


class Branching(Small):
    def forward(self, x):
        if x.mean() > 0:
            x = -x
        return super().forward(x)


class NoLinear(nn.Sequential):
    def __init__(self, num_classes):
        super().__init__(nn.Conv2d(2, num_classes, 8), nn.Flatten())


class WrongClasses(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(128, 7))


class Sqrt(nn.Module):
    def forward(self, x):
        return (x * 0).sqrt()


class BadBackward(nn.Sequential):
    """Finite forward, and not finite backward from `root` on."""

    def __init__(self, num_classes):
        super().__init__()
        for name, layer in {"flat": nn.Flatten(), "first": nn.Linear(128, 8), "root": Sqrt()}.items():
            self.add_module(name, layer)
        self.add_module("head", nn.Linear(8, num_classes))


class Crashing(Small):
    """Fails in evaluation while a file named `broken` lies in the current folder, if it is told to mind that."""

    def __init__(self, input_shape, num_classes, fragile):
        super().__init__(input_shape, num_classes)
        self.fragile = fragile

    def forward(self, x):
        if self.fragile and not self.training and Path("broken").exists():
            raise OSError("planted crash")
        return super().forward(x)


class Signalling(Small):
    """Sends its own process the signal in $SIGNAL at a set forward pass."""

    passes = 0

    def forward(self, x):
        Signalling.passes += torch.is_grad_enabled()
        if Signalling.passes == 12 and "SIGNAL" in os.environ:
            os.kill(os.getpid(), int(os.environ.pop("SIGNAL")))
        return super().forward(x)
