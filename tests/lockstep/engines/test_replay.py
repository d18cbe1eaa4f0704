"""A stack that replays a recorded step gets the bits of one that runs its Python, or does not replay."""

from functools import partial
from itertools import count
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lockstep.engines import compiling
from lockstep.engines.stack import tracing
from lockstep.tasks.task import UserLoss
from tests.library import ADAMW, BLOCKS, CLASSES, LAMB, MLP, PLAIN_SGD, VIT, dynamic, images, precision, trained
from tests.support import advance, same_bits

slow = pytest.mark.slow
passes = 0
settings = ModuleType("settings")
settings.passes = 0
counter = count()


@pytest.fixture(autouse=True)
def short_runs_replay(monkeypatch):
    monkeypatch.setattr(compiling, "_REPLAY_STEPS", 1)


def replaying(built):
    """For each size of batch, whether a recording has passed its checks."""
    return [
        any(own._checks[t] == tracing._CHECKS for t in own._traces.values() if t)
        for own in built.engine._replays.values()
    ]


ALIKE = {
    "short batch": {"model": partial(MLP, batch_norm=True), "optimizer": ADAMW, "data": images(12), "ema": 0.9},
    "fp16": {"optimizer": LAMB, "precision": precision("fp16", loss_scaling=dynamic(2.0**24)), "accumulate": 2},
    "nvfp4": {"model": partial(VIT, depth=1), "precision": precision("nvfp4", include=BLOCKS)},
    "fp8": {"precision": "fp8", "clip_norm": 0.1, "decay": "cosine"},
}


@pytest.mark.parametrize("case", [name if name == "short batch" else pytest.param(name, marks=slow) for name in ALIKE])
def test_replayed_steps_have_the_bits_of_eager_ones(case):
    replayed, eager = (trained(members=3, compile=choice, **ALIKE[case]) for choice in ("auto", False))
    assert same_bits(advance(replayed, 14), advance(eager, 14))
    assert same_bits(replayed.engine.state(), eager.engine.state())
    assert set(replaying(replayed)) == {True}
    assert replaying(eager) == []


class Linear(nn.Linear):
    def __init__(self):
        super().__init__(128, CLASSES)

    def forward(self, x):
        return self.then(super().forward(x.flatten(1)))


class CountsInAGlobal(Linear):
    def then(self, y):
        global passes
        passes += 1
        return y if passes < 1000 else 2 * y


class CountsInItsClass(Linear):
    passes = 0

    def then(self, y):
        CountsInItsClass.passes += 1
        return y if self.passes < 1000 else 2 * y


class CountsInAnotherModule(Linear):
    def then(self, y):
        settings.passes += 1
        return y if settings.passes < 1000 else 2 * y


class CountsByAnIterator(Linear):
    def then(self, y):
        return y if next(counter) < 1000 else 2 * y


class InNumpy(torch.autograd.Function):
    """A recording takes what this gives for a constant."""

    @staticmethod
    def forward(y):
        return torch.from_numpy(y.detach().numpy() * 2)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad * 2

    @staticmethod
    def vmap(info, dims, y):
        return InNumpy.apply(y), dims[0]


class LeavesTorch(Linear):
    def then(self, y):
        return InNumpy.apply(y)


class ReadsAConstant(Linear):
    def then(self, y):
        return y * torch.ones(2).sum().item()


def counting_loss():
    calls = []

    def loss(outputs, targets):
        calls.append(None)
        return F.cross_entropy(outputs, targets, label_smoothing=0.1 * (len(calls) > 1000))

    return UserLoss(loss)


@pytest.mark.parametrize(
    "model", [CountsInAGlobal, CountsInItsClass, CountsInAnotherModule, CountsByAnIterator, LeavesTorch, ReadsAConstant]
)
def test_a_model_whose_python_matters_is_not_replayed(model):
    built, eager = (trained(model, PLAIN_SGD, 2, compile=choice) for choice in ("auto", False))
    assert same_bits(advance(built, 6), advance(eager, 6))
    assert replaying(built) == [False]


def test_nor_is_a_loss_that_counts_its_calls():
    built = trained(members=2, compile="auto", loss=counting_loss())
    advance(built, 6)
    assert replaying(built) == [False]
