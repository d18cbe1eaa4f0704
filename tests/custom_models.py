"""Models as users write them."""

import math
import os
from pathlib import Path

import torch
from torch import nn


def is_a_step(x):
    """The trials before training take two samples."""
    return torch.is_grad_enabled() and len(x) > 2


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
        if self.fragile and not self.training and len(x) > 2 and Path("broken").exists():
            raise OSError("planted crash")
        return super().forward(x)


class Signalling(Small):
    """Sends its own process the signal in $SIGNAL in the eleventh step."""

    passes = 0

    def forward(self, x):
        Signalling.passes += is_a_step(x)
        if Signalling.passes == 11 and "SIGNAL" in os.environ:
            os.kill(os.getpid(), int(os.environ.pop("SIGNAL")))
        return super().forward(x)


class OnOneRank(Small):
    """Misbehaves once, as $FAULT says, on rank $FAULTY_RANK at its eleventh step. The file `struck` remembers that."""

    passes = 0

    def forward(self, x):
        OnOneRank.passes += is_a_step(x)
        own = os.environ.get("RANK", os.environ.get("SLURM_PROCID")) == os.environ.get("FAULTY_RANK", "1")
        if own and OnOneRank.passes == 11 and (fault := os.environ.get("FAULT")):
            try:
                Path("struck").touch(exist_ok=False)
            except FileExistsError:
                return super().forward(x)
            if fault == "error":
                raise OSError("planted crash")
            os.kill(os.getpid(), int(fault))
        return super().forward(x)


class Attending(nn.Module):
    """Takes tokens, lengths and a mask, and returns several things."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(30, 16), nn.Linear(16, 3)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.3, batch_first=True)

    def forward(self, tokens, lengths, mask):
        x = self.layer(self.embed(tokens), src_key_padding_mask=~mask)
        pooled = (x * mask[..., None]).sum(1) / lengths[:, None]
        return {"scores": self.head(pooled), "pooled": pooled, "count": len(tokens)}


class Demo(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear1, self.linear2 = nn.Linear(3, 4), nn.Linear(4, 5)

    def forward(self, x):
        return self.linear2(self.linear1(x))


class Heads(nn.Module):
    """A shared trunk, and a nested weight with two shards."""

    def __init__(self, input_shape, num_classes):
        super().__init__()
        self.trunk = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), 6), nn.BatchNorm1d(6), nn.Tanh())
        self.head = nn.Linear(6, num_classes)
        self.head.weight = nn.Parameter(torch.randn(2, num_classes, 6) / 3)

    def forward(self, x):
        return self.head(self.trunk(x))


def focal(outputs, targets, gamma):
    losses = nn.functional.cross_entropy(outputs, targets, reduction="none")
    return ((1 - (-losses).exp()) ** gamma * losses).mean()


class Forgetful(torch.optim.SGD):
    taken = 0

    def step(self):
        self.taken += 1
        super().step()
