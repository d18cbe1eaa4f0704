"""Passes that differ from step to step, and models that take a hand in their own backward pass."""

import random
import warnings
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.conformance.case import CLASSES, WIDTH, Case, adamw


class Residual(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(dropout)) for _ in range(3)
        )
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + self.branch(block, x)
        return self.head(x)

    def branch(self, block, x):
        return block(x)


class LayerDrop(Residual):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def branch(self, block, x):
        return 0 if self.training and self.draw() < 0.5 else block(x)


class Checkpointed(Residual):
    def __init__(self, reentrant):
        super().__init__(dropout=0.2)
        self.reentrant = reentrant

    def branch(self, block, x):
        return checkpoint(block, x, use_reentrant=self.reentrant) if self.training else block(x)


class CheckpointedLoop(Checkpointed):
    """One block is recomputed three times, so that its gradient arrives in three backward passes."""

    def branch(self, block, x):
        return super().branch(self.blocks[0], x)


class MixtureOfExperts(nn.Module):
    """Has so many experts that each step leaves some without a sample."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 10)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, CLASSES) for _ in range(10))

    def forward(self, x):
        gates, chosen = self.router(x).softmax(1).max(1)
        logits = x.new_zeros(len(x), CLASSES)
        for index in chosen.unique().tolist():
            rows = chosen == index
            logits[rows] = gates[rows, None] * self.experts[index](x[rows])
        return logits


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -0.5 * grad


class ClippedIdentity(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.clamp(-0.5, 0.5)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad


class WithFunction(Residual):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def branch(self, block, x):
        return block(self.function.apply(x))


class InputGradient(Residual):
    """Differentiates within its forward pass, as a model of a potential does."""

    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            (force,) = torch.autograd.grad(super().forward(x).square().sum(), x, create_graph=self.training)
        return force[:, :CLASSES] / 4


class FunctionalGradient(Residual):
    def forward(self, x):
        return torch.func.grad(lambda z: Residual.forward(self, z).square().sum())(x)[:, :CLASSES] / 4


def with_forward_hooks():
    model = Residual()
    model.stem.register_forward_pre_hook(lambda _module, inputs: (inputs[0].flip(1),))
    model.stem.register_forward_hook(lambda module, _inputs, output: output * module.bias.exp())
    return model


def with_backward_hook():
    model = Residual()
    model.head.register_full_backward_hook(lambda _module, grads, _outputs: (2 * grads[0],))
    return model


def with_parameter_hook():
    model = Residual()
    mask = torch.rand(WIDTH, WIDTH) < 0.5
    model.stem.weight.register_hook(lambda grad: grad * mask)
    return model


class ActivationHook(Residual):
    def branch(self, block, x):
        x = block(x)
        if x.requires_grad:
            x.register_hook(lambda grad: grad / 3)
        return x


class FeaturesByHook(Residual):
    def __init__(self):
        super().__init__()
        self.features = {}
        self.stem.register_forward_hook(lambda _module, _inputs, output: self.features.update(stem=output))

    def forward(self, x):
        return super().forward(x) + self.features["stem"][:, :CLASSES]


def scripted():
    model = Residual()
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        model.blocks[1] = torch.jit.script(model.blocks[1])
    return model


CASES = {
    "dropout": Case(partial(Residual, 0.3), by_rank=True),
    "layer_drop_by_torch": Case(partial(LayerDrop, partial(torch.rand, ())), by_rank=True, in_turn="a tensor's value"),
    "layer_drop_by_random": Case(
        partial(LayerDrop, random.random), by_rank=True, optimizer=adamw, in_turn="from Python"
    ),
    "layer_drop_by_numpy": Case(partial(LayerDrop, np.random.rand), by_rank=True, in_turn="from NumPy"),
    "mixture_of_experts": Case(MixtureOfExperts, in_turn="shape"),
    "checkpointing": Case(partial(Checkpointed, reentrant=False), by_rank=True, in_turn="recompute"),
    "reentrant_checkpointing": Case(partial(Checkpointed, reentrant=True), by_rank=True, in_turn="setup_context"),
    "reentrant_checkpointing_of_a_shared_block": Case(
        partial(CheckpointedLoop, reentrant=True), by_rank=True, in_turn="setup_context"
    ),
    "autograd_function": Case(partial(WithFunction, ReverseGradient), in_turn="setup_context"),
    "autograd_function_with_vmap_rule": Case(partial(WithFunction, ClippedIdentity)),
    "gradient_in_forward": Case(InputGradient, in_turn="requires_grad_"),
    "functional_gradient_in_forward": Case(FunctionalGradient),
    "forward_hooks": Case(with_forward_hooks),
    "backward_hook": Case(with_backward_hook, in_turn="setup_context"),
    "parameter_hook": Case(with_parameter_hook, in_turn="gradient hook"),
    "activation_hook": Case(ActivationHook),
    "features_by_hook": Case(FeaturesByHook, in_turn="attribute"),
    "torchscript": Case(scripted),
}
