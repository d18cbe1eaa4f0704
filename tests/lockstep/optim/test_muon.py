"""Muon against torch's, which takes only matrices, and against torch's AdamW for the rest."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from lockstep import Layout, replicate
from lockstep.core.errors import UserError
from lockstep.engines.stack.engine import StackedEngine
from lockstep.optim import Muon
from lockstep.optim.scheduled import Schedule
from lockstep.training.setup import Job
from tests.library import LENET, MLP, VIT, precision, seeded, trained
from tests.support import MLP as MLP_COMMAND
from tests.support import advance, config, distance, rows, run, same_bits, snapshot, updates, weights

MUON = partial(Muon, lr=0.02, eps=1e-5)  # a larger eps keeps AdamW from making whole steps of noise


def moved(make, shape, steps=4, flatten=False):
    """How far an optimizer moves a random tensor, given random gradients."""
    generator = torch.Generator().manual_seed(0)
    start, *grads = (torch.randn(shape, generator=generator) for _ in range(steps + 1))
    weight = nn.Parameter(start.flatten(1).clone() if flatten else start.clone())
    optimizer = make([weight])
    for grad in grads:
        weight.grad = grad.reshape(weight.shape)
        optimizer.step()
    return weight.detach().reshape(shape) - start


@pytest.mark.parametrize("shape", [(48, 48), (96, 24), (24, 96), (16, 8, 3, 3), (16, 8, 5)], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"nesterov": False, "momentum": 0.5, "weight_decay": 0}, {"adjust_lr_fn": "match_rms_adamw", "lr": 0.1}],
    ids=["defaults", "no-nesterov", "match-adamw"],
)
def test_the_update_is_torchs(shape, options):
    expected = moved(partial(torch.optim.Muon, **options), shape, flatten=True)
    assert distance(moved(partial(Muon, **options), shape), expected) < 0.03  # all of which is torch's bf16:
    assert distance(moved(partial(Muon, bf16=True, **options), shape), expected) < 1e-3


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(3, 20, 6) / 4)
        self.conv, self.head = nn.Conv1d(2, 4, 12, stride=13), nn.Linear(12, 4)

    def forward(self, x):
        x = self.conv(x.flatten(2)).flatten(1)
        return self.head((x @ self.experts).tanh()[..., :4].movedim(0, 1).flatten(1))


def test_each_matrix_of_a_stack_moves_as_under_torchs_muon_and_a_kernel_as_one():
    model = Experts()
    bare = nn.Parameter(torch.zeros(4, 24, 9))
    tensors = [*model.experts, *bare, model.conv.weight.flatten(1)]
    matrices = [nn.Parameter(tensor.detach().clone()) for tensor in tensors]
    for weight in (model.experts, bare, model.conv.weight):
        weight.grad = torch.randn_like(weight)
    for matrix, grad in zip(
        matrices, [*model.experts.grad, *bare.grad, model.conv.weight.grad.flatten(1)], strict=True
    ):
        matrix.grad = grad
    before = [matrix.detach().clone() for matrix in matrices]
    for optimizer in (Muon(model, 0.1, bf16=True), Muon([bare], 0.1, bf16=True), torch.optim.Muon(matrices, 0.1)):
        optimizer.step()
    ours = [*model.experts, *bare, model.conv.weight.flatten(1)]
    assert max(distance(a - start, b - start) for a, b, start in zip(ours, matrices, before, strict=True)) < 1e-3


def test_a_stack_of_members_orthogonalises_each_expert_too():
    together, alone = (updates(trained(Experts, MUON, members), 2) for members in (2, 1))
    assert distance(snapshot(together, slice(1)), alone) < 1e-3
    flattened = updates(trained(Experts, partial(MUON, flatten=True)), 2)
    assert distance(flattened["experts"], alone["experts"]) > 0.1


@pytest.mark.parametrize("most", [2**20, 2 * 8 * 36])
def test_matrices_of_one_size_move_together_as_they_do_alone(most, monkeypatch):
    monkeypatch.setattr("lockstep.optim.muon._MOST_IN_A_BATCH", most)
    shapes = [(8, 36), (36, 8), (8, 8), (8, 4, 3, 3), (8, 8), (9, 32)]
    together, alone = ([nn.Parameter(torch.zeros(shape)) for shape in shapes] for _ in range(2))
    for scale, (one, other) in enumerate(zip(together, alone, strict=True)):
        one.grad = other.grad = torch.randn_like(one) * 10**scale
        Muon([other]).step()
    Muon(together).step()
    assert max(map(distance, together, alone)) < 1e-4


@pytest.mark.parametrize("shape", [(7,), (1, 5, 8), (6, 1, 1)], ids=str)
def test_a_vector_gets_torchs_adamw(shape):
    ours = partial(Muon, adamw_lr=0.1, adamw_weight_decay=0.3, betas=(0.8, 0.9))
    theirs = partial(torch.optim.AdamW, lr=0.1, weight_decay=0.3, betas=(0.8, 0.9))
    assert distance(moved(ours, shape), moved(theirs, shape)) < 1e-5


def language_model(tied=False):
    layers = {"embed": nn.Embedding(9, 8), "hidden": nn.Linear(8, 8), "norm": nn.LayerNorm((2, 8))}
    model = nn.ModuleDict(layers | {"out": nn.Linear(8, 9, bias=False), "positions": nn.Embedding(2, 8)})
    if tied:
        model.out.weight = model.embed.weight
    return model


def rates(model, **options):
    optimizer = Muon(model, lr=1, embedding_lr=2, adamw_lr=3, **options)
    assert [group["use_muon"] for group in optimizer.param_groups] == [g["lr"] == 1 for g in optimizer.param_groups]
    by_weight = {weight: group["lr"] for group in optimizer.param_groups for weight in group["params"]}
    return {name: by_weight[weight] for name, weight in model.named_parameters() if by_weight[weight] != 3}


def test_embeddings_the_head_and_vectors_get_adamw():
    assert rates(language_model()) == {"hidden.weight": 1, "embed.weight": 2, "positions.weight": 2}
    assert rates(language_model(tied=True)) == {"hidden.weight": 1, "positions.weight": 2}
    assert rates(language_model(), head=["hid*"]) == {"out.weight": 1, "embed.weight": 2, "positions.weight": 2}
    assert rates(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Linear(4, 4), nn.Linear(4, 1))) == {"0.weight": 1, "1.weight": 1}
    with pytest.raises(UserError, match=r"'output', which matches no layer or parameter. Nearest: out$"):
        Muon(language_model(), head=["output"])


def test_groups_of_ones_own_keep_their_names_and_settings_and_survive_a_state_dict():
    model = language_model()
    groups = [
        {"params": model.hidden.named_parameters(), "lr": 5},
        {"params": model.out.named_parameters("out"), "use_muon": False},
    ]
    optimizer = Muon(groups, adamw_lr=3)
    found = [(group["param_names"], group["use_muon"], group["lr"]) for group in optimizer.param_groups]
    assert found == [(["weight"], True, 5), (["bias"], False, 5), (["out.weight"], False, 3)]
    model.out(model.hidden(torch.randn(4, 8))).square().sum().backward()
    optimizer.step()
    twin = copy.deepcopy(optimizer)
    twin.state.clear()
    twin.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(twin.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("options", [{"lr": -1}, {"momentum": 1}, {"adjust_lr_fn": "rms"}, {"head": ["0"]}], ids=str)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Muon(nn.Linear(2, 2).parameters(), **options)


@pytest.mark.parametrize("model", [LENET, VIT], ids=["lenet", "vit"])
def test_a_fused_job_equals_its_solo_run(model):
    optimizers = [partial(MUON, weight_decay=0), partial(MUON, lr=0.01, momentum=0.8, adamw_lr=0.003)]
    jobs = [Job(optimizer, seed, warmup_steps=2) for seed, optimizer in enumerate(optimizers)]
    fused = trained(model, jobs=jobs, decay="trapezoid", cooldown=0.9, epochs=2)
    assert isinstance(fused.engine, StackedEngine)
    assert fused.execution.functional.groups, "the members' own optimizers would pass too"
    together = updates(fused, 8)
    for k, job in enumerate(jobs):
        alone = updates(trained(model, jobs=[job], decay="trapezoid", cooldown=0.9, epochs=2), 8)
        assert distance(snapshot(together, slice(k, k + 1)), alone) < 1e-3


def test_replicas_make_the_update_of_one_model():
    replicas = updates(trained(optimizer=MUON, layout=Layout(replicas=2)), 4)
    assert distance(replicas, updates(trained(optimizer=MUON), 4)) < 1e-3


@pytest.mark.parametrize(
    "options", [{}, {"members": 2}, {"precision": precision("fp8", level="O2")}], ids=["plain", "stack", "O2"]
)
def test_it_resumes_to_the_bit(options):
    whole, second = (trained(optimizer=MUON, **options) for _ in range(2))
    advance(whole, 2)
    second.engine.load(snapshot(whole.engine.state()))
    for built in (whole, second):
        advance(built, 2, first=3)
    assert same_bits(second.engine.state(), whole.engine.state())


def test_replicas_refuse_it():
    model = nn.Linear(2, 2)
    with pytest.raises(UserError, match="Replicas do not know Muon"):
        replicate(model, Muon(model), Layout(replicas=2))


def test_the_command_trains_as_a_plain_loop_with_muon_and_the_trapezoid():
    keys = "optimizer=muon optimizer.eps=1e-5 schedule=trapezoid schedule.cooldown=0.4 schedule.warmup_steps=2"
    run(f"{MLP_COMMAND} {keys} train.epochs=2 train.log_every=1")
    factors = [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert [row["train/lr"] / 0.02 for row in rows("run") if "train/lr" in row] == pytest.approx(factors)
    assert "Muon leaves to AdamW: head.weight, all vectors." in Path("run/train.log").read_text()

    model, loader = seeded(MLP), trained().loader
    optimizer = MUON(model, weight_decay=0, adamw_lr=0.002, adamw_weight_decay=0, betas=(0.9, 0.95))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [*factors, 0].__getitem__)
    for step in range(1, 11):
        inputs, targets = loader.batch(step).member(0)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        scheduler.step()
    assert distance(weights("run"), model.state_dict()) < 1e-4


def test_a_cooldown_that_would_reach_into_the_warm_up_starts_after_it():
    trapezoid, linear = Schedule("trapezoid", "linear", 10, cooldown=0.9), Schedule("linear", "linear", 10)
    assert [trapezoid.at(t, 4) for t in range(10)] == pytest.approx([linear.at(t, 4) for t in range(10)])


def test_another_schedule_refuses_a_cooldown():
    with pytest.raises(UserError, match="schedule=trapezoid"):
        config("schedule=cosine schedule.cooldown=0.5")
