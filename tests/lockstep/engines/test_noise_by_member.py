"""A member of a stack draws the dropout masks and other noise of its solo run."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lockstep.training.setup import Job
from tests.library import CLASSES, MLP, SGD, SPIRAL_MLP, VIT, spirals, trained
from tests.support import distance, same_bits, snapshot, updates


class Noisy(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.body, self.head, self.noise = nn.Linear(128, 24), nn.Linear(24, CLASSES), noise

    def forward(self, x):
        x = self.body(x.flatten(1)).tanh()
        return self.head(self.noise(x) if self.training else x)


def every_kind(x):
    x = x + torch.randn_like(x) * torch.rand(len(x), 1) + torch.randint(3, (24,)) + torch.empty_like(x).uniform_()
    x = x * torch.bernoulli(torch.full_like(x, 0.9)) + torch.normal(x.detach(), torch.ones(24))
    x = F.dropout1d(x.view(-1, 6, 4), 0.2).flatten(1) + F.gumbel_softmax(x) + F.dropout(x.T, 0.1).T
    return torch.native_dropout(x, 0.2, True)[0] / 4


class Langevin(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.add_(torch.randn_like(weight) * 0.01 - 0.02 * weight.grad)


def against_solo_runs(model, **options):
    stack = trained(model, members=3, **options)
    together = updates(stack, 3)
    options |= {"compile": False}
    alone = [updates(trained(model, members=range(k, k + 1), **options), 3) for k in range(3)]
    return stack.execution, max(distance(snapshot(together, slice(k, k + 1)), alone[k]) for k in range(3))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (partial(VIT, depth=2, dropout=0.2, attention_dropout=0.2, drop_path=0.3), {"accumulate": 2}),
        (partial(Noisy, every_kind), {}),
        (partial(MLP, dropout=0.3), {"optimizer": lambda model: Langevin(model.parameters())}),
        pytest.param(
            partial(SPIRAL_MLP, hidden=[8, 8], dropout=0.3),
            {"compile": True, "data": spirals()},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["vit", "every kind", "noisy optimizer", "compiled"],
)
def test_each_member_equals_its_solo_run(model, options):
    execution, error = against_solo_runs(model, **options)
    assert (execution.in_turn, execution.compiled) == (None, "compile" in options)
    assert error < 1e-4


class NoisyGradient(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.clone())
    setup_context = staticmethod(lambda *_, **__: None)

    @staticmethod
    def backward(_, grad):
        return grad * torch.rand_like(grad)


@pytest.mark.parametrize(
    ("noise", "reason"),
    [(lambda x: x[:, torch.randperm(24)], "numbers from randperm"), (NoisyGradient.apply, "backward pass draws")],
)
def test_members_take_turns_for_a_draw_that_vmap_cannot_divide(noise, reason):
    execution, error = against_solo_runs(partial(Noisy, noise))
    assert (reason in execution.in_turn, error) == (True, 0), execution.in_turn


def test_a_member_keeps_its_bits_among_other_neighbours():
    first, second = (
        updates(trained(partial(MLP, dropout=0.3), jobs=[Job(SGD, seed) for seed in seeds]), 3)
        for seeds in ([0, 1, 2], [2, 5])
    )
    assert same_bits(snapshot(first, 2), snapshot(second, 0))
