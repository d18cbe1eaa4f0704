"""Parameters that come late, are derived, are shared, are frozen or have an unusual type."""

import warnings
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from tests.conformance.case import CLASSES, WIDTH, Case, adamw, double_vector, image


def mlp(wrap=lambda layer: layer):
    return nn.Sequential(wrap(nn.Linear(WIDTH, WIDTH)), nn.Tanh(), nn.Linear(WIDTH, CLASSES))


def lazy():
    return nn.Sequential(
        nn.LazyConv2d(4, 3, bias=False), nn.LazyBatchNorm2d(), nn.Tanh(), nn.Flatten(), nn.LazyLinear(CLASSES)
    )


class BuiltInFirstPass(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 3)
        self.head = None

    def forward(self, x):
        x = self.conv(x).tanh().flatten(1)
        if self.head is None:
            self.head = nn.Linear(x.shape[1], CLASSES)
        return self.head(x)


def old_weight_norm(layer):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return nn.utils.weight_norm(layer)


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


def symmetric(layer):
    return parametrize.register_parametrization(layer, "weight", Symmetric())


def pruned(layer):
    return prune.l1_unstructured(layer, "weight", amount=0.4)


class SharedLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(WIDTH, WIDTH)] * 3)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        for block in self.blocks:
            x = block(x).tanh()
        return self.head(F.linear(x, self.blocks[0].weight.T))


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.factors = nn.ParameterList([torch.randn(WIDTH, 4) / 2, torch.randn(4, CLASSES) / 2])
        self.extras = nn.ParameterDict({"temperature": torch.tensor(0.5), "shift": torch.zeros(CLASSES)})
        self.heads = nn.ModuleDict({"used": nn.PReLU(), "unused": nn.Linear(2, 2)})

    def forward(self, x):
        x = self.heads["used"](x @ self.factors[0]) @ self.factors[1]
        return x * self.extras["temperature"].exp() + self.extras["shift"]


class LowRankAdapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, CLASSES).requires_grad_(False)
        self.down = nn.Parameter(torch.randn(WIDTH, 2))
        self.up = nn.Parameter(torch.zeros(2, CLASSES))

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up


class ClampedInForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x):
        with torch.no_grad():
            self.layers[0].weight.clamp_(-0.2, 0.2)
        return self.layers(x)


class RenormedThroughData(nn.Module):
    """A max-norm constraint, as EEGNet's implementations write it."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        self.head.weight.data = torch.renorm(self.head.weight.data, p=2, dim=0, maxnorm=0.5)
        return self.head(x)


class Staged(nn.Module):
    """Freezes or unfreezes its first layer after two steps."""

    def __init__(self, starts_frozen):
        super().__init__()
        self.layers = mlp()
        self.layers[0].requires_grad_(not starts_frozen)
        self.starts_frozen = starts_frozen
        self.steps = 0

    def forward(self, x):
        self.steps += self.training
        if self.steps > 2:
            self.layers[0].requires_grad_(self.starts_frozen)
        return self.layers(x)


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(WIDTH // 2 + 1, dtype=torch.complex64))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        return self.head(torch.fft.irfft(torch.fft.rfft(x) * self.filter))


def in_float64():
    return mlp().double()


CASES = {
    "lazy_modules": Case(lazy, image, by_rank=True, dry_run=True),
    "layer_built_in_first_pass": Case(BuiltInFirstPass, image, dry_run=True),
    "old_weight_norm": Case(partial(mlp, old_weight_norm)),
    "weight_norm": Case(partial(mlp, parametrizations.weight_norm)),
    "old_spectral_norm": Case(partial(mlp, nn.utils.spectral_norm), in_turn="no rule"),
    "spectral_norm": Case(partial(mlp, parametrizations.spectral_norm), in_turn="no rule"),
    "orthogonal": Case(partial(mlp, parametrizations.orthogonal)),
    "own_parametrization": Case(partial(mlp, symmetric)),
    "pruned": Case(partial(mlp, pruned)),
    "shared_layer": Case(SharedLayer),
    "parameter_containers": Case(Containers),
    "low_rank_adapter": Case(LowRankAdapter, optimizer=adamw),
    "weight_clamped_in_forward": Case(ClampedInForward, in_turn="no rule"),
    "weight_renormed_through_data": Case(RenormedThroughData, in_turn="no rule"),
    "unfreezing": Case(partial(Staged, starts_frozen=True), in_turn="attribute"),
    "freezing": Case(partial(Staged, starts_frozen=False), in_turn="attribute"),
    "complex_parameter": Case(Spectral, optimizer=adamw, in_turn="complex"),
    "float64": Case(in_float64, double_vector),
}
