"""PopTorch's replication tests, made strict, and random layouts against a naive loop."""

import copy
import random

import pytest
import torch
from torch import nn

from lockstep import Group, Layout, UserError, replicate
from lockstep.models.gemm import Gemm
from lockstep.optim import Lamb
from tests.ranks import on_each
from tests.support import distance


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.B, self.C = nn.Parameter(torch.randn(4, 6)), nn.Parameter(torch.randn(2, 6))

    def forward(self, a, target, alpha):
        y = alpha * a @ self.B + 0.14 * self.C
        return y, nn.functional.l1_loss(y, target)


def moved(model, start):
    return {name: weight.detach() - start[name] for name, weight in model.named_parameters()}


def affine_problem():
    torch.manual_seed(0)
    model = Affine()
    return model, copy.deepcopy(model.state_dict()), torch.randn(8, 4), torch.randn(8, 6)


def affine_step(world, reduction):
    model, start, a, target = affine_problem()
    with torch.no_grad():
        model.B += world.rank  # the first rank's weights count
    trainer = replicate(model, torch.optim.SGD(model.parameters(), 0.01), Layout(replicas=4, reduction=reduction))
    return trainer(a, target, 0.61), moved(model, start)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_replicas_equal_one_model_that_accumulates(ranks, reduction):
    model, start, a, target = affine_problem()
    passes = [model(*part, 0.61) for part in zip(a.split(2), target.split(2), strict=True)]
    (sum(loss for _, loss in passes) / (4 if reduction == "mean" else 1)).backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    for rank, ((y, losses), update) in enumerate(on_each(ranks, affine_step, reduction)):
        own = passes[rank * 4 // ranks : (rank + 1) * 4 // ranks]
        torch.testing.assert_close(y, torch.cat([output for output, _ in own]))
        torch.testing.assert_close(losses, torch.stack([loss for _, loss in own]))
        assert distance(update, moved(model, start)) < 1e-5


def gemm_problem(shards):
    torch.manual_seed(0)
    model = Gemm([40], 56, shards)
    return model, torch.optim.SGD(model.parameters(), 0.01), torch.randn(24, 40)


def sharded_gemm(_world, inputs, weights):
    model, optimizer, x = gemm_problem(4)
    trainer = replicate(model, optimizer, Layout(replicas=8, inputs=Group(inputs, 4), weights={"W": Group(weights, 2)}))
    return torch.stack([trainer(x)[-1] for _ in range(4)]), torch.cat(list(model.W.detach()), dim=1)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kinds", [("consecutive", "orthogonal"), ("orthogonal", "consecutive")])
def test_a_sharded_product_equals_the_whole_one(ranks, kinds):
    (model, optimizer, x), expected = gemm_problem(None), []
    for _ in range(4):
        optimizer.zero_grad()
        expected.append(model(x)[-1])
        expected[-1].backward()
        optimizer.step()
    results = on_each(ranks, sharded_gemm, *kinds)
    assert (torch.cat([losses for losses, _ in results], 1).mean(1) - torch.stack(expected)).abs().max() < 1e-6
    assert all((whole - model.W).abs().max() < 1e-6 for _, whole in results)


class Row(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.W = nn.Parameter(weight.clone())

    def forward(self, x):
        return (x * self.W).square().mean()


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, Lamb])
def test_ungrouped_replicas_equal_separate_runs(kind):
    start, x = torch.randn(4, 6), torch.randn(4, 6)
    model = Row(start)
    trainer = replicate(
        model, optimizer := kind(model.parameters(), 0.1), Layout(replicas=4, weights={"W": Group("none")})
    )
    for _ in range(3):
        trainer(x)
    for replica in range(4):
        alone = Row(start[replica])
        own = kind(alone.parameters(), 0.1)
        for _ in range(3):
            own.zero_grad()
            (alone(x[replica, None]) / 4).backward()
            own.step()
        assert distance(model.W[replica] - start[replica], alone.W - start[replica]) < 1e-5
        for key, values in own.state[alone.W].items():
            assert len(optimizer.state[model.W][key]) == 4
            assert optimizer.state[model.W][key][replica].tolist() == pytest.approx(
                torch.as_tensor(values).tolist(), 1e-4
            )


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return (y := self.body(x)), y.square().mean()


def groups_by_hand(group, replicas):
    size = group.size or (replicas if group.kind == "all" else 1)
    everyone = torch.arange(replicas)
    members = everyone.view(size, -1).T if group.kind == "orthogonal" else everyone.view(-1, size)
    return members.tolist()


def random_problem(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    replicas, iterations = chance.choice([2, 4, 6, 12]), chance.choice([1, 2, 4])

    def group():
        kind = chance.choice(["all", "none", "consecutive", "orthogonal", "consecutive", "orthogonal"])
        sizes = [size for size in range(1, replicas + 1) if replicas % size == 0]
        return Group(kind, None if kind in ("all", "none") else chance.choice(sizes))

    model = Nested()
    layout = Layout(
        replicas=replicas,
        inputs=group(),
        weights={name: group() for name in chance.sample(["body.0.weight", "body.0.bias", "body.2.weight"], 2)},
        reduction=chance.choice(["sum", "mean"]),
        accumulate=chance.randint(1, 3),
        iterations=iterations,
        outputs=chance.choice(["all", "final", "sum", min(2, iterations)]),
        read_back="replica",
    )
    for name, weight in model.named_parameters():
        if name in layout.weights and layout.weights[name].kind != "all":
            weight.data = torch.randn(len(groups_by_hand(layout.weights[name], replicas)), *weight.shape)
    slices = len(groups_by_hand(layout.inputs, replicas))
    return model, layout, torch.randn(iterations * layout.accumulate * slices * 2, 3)


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.02, momentum=0.5, weight_decay=0.1)


def replicated(_world, seed):
    model, layout, x = random_problem(seed)
    trainer = replicate(model, sgd(model.parameters()), layout)
    return trainer.weights(), trainer(x), trainer.weights(), trainer.gradients()


def naive_loop(layout, x, start):
    models = [Nested() for _ in range(layout.replicas)]
    for replica, model in enumerate(models):
        model.load_state_dict({name: rows[replica] for name, rows in start.items()})
    optimizers, batches, results = [sgd(model.parameters()) for model in models], iter(x.split(2)), []
    for iteration in range(1, layout.iterations + 1):
        for _ in range(layout.accumulate):
            outputs = {}
            for members in groups_by_hand(layout.inputs, layout.replicas):
                batch = next(batches)
                for replica in members:
                    outputs[replica] = models[replica](batch)
                    outputs[replica][-1].backward()
            results.append((iteration, torch.stack([outputs[r][0].detach() for r in range(layout.replicas)])))
        for name, _ in models[0].body.named_parameters("body"):
            for members in groups_by_hand(layout.weights.get(name, Group("all")), layout.replicas):
                total = sum(models[replica].get_parameter(name).grad for replica in members)
                for replica in members:
                    divisor = layout.replicas * layout.accumulate if layout.reduction == "mean" else 1
                    models[replica].get_parameter(name).grad = total / divisor
        last_gradient = models[0].body[2].bias.grad
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    every = [y for _, y in results]
    chosen = {"all": every, "final": every[-1:], "sum": [sum(every)]}.get(layout.outputs)
    outputs = torch.stack(chosen or [y for iteration, y in results if iteration % layout.outputs == 0])
    return outputs, {name: torch.stack([m.state_dict()[name] for m in models]) for name in start}, last_gradient


@pytest.mark.parametrize(("ranks", "seeds"), [(1, range(40)), (2, range(40, 50))])
def test_random_layouts_equal_a_naive_loop(ranks, seeds):
    for seed in seeds:
        _, layout, x = random_problem(seed)
        for rank, (start, (y, _), end, gradients) in enumerate(on_each(ranks, replicated, seed)):
            outputs, expected, gradient = naive_loop(layout, x, start)
            torch.testing.assert_close(y, outputs.chunk(ranks, dim=1)[rank].flatten(0, 2), rtol=1e-4, atol=1e-5)
            assert distance(*({n: of[n] - start[n] for n in start} for of in (end, expected))) < 1e-4, seed
            assert distance(gradients["body.2.bias"], gradient) < 1e-4
            assert "unused" not in gradients


def test_a_layout_prints_who_has_what():
    layout = Layout(replicas=4, inputs=Group("consecutive", size=2), weights={"W": Group("orthogonal", size=2)})
    lines = [line.split() for line in str(layout).splitlines()]
    assert lines == [["replica", "data", "slice", "shard", "of", "W"], *map(list, ["000", "101", "210", "311"])]


def step(layout, optimizer=torch.optim.SGD, samples=24, **options):
    model = Gemm([40], 56, 4)
    replicate(model, optimizer(model.parameters(), **options), layout)(torch.randn(samples, 40))


SHARDED = {"replicas": 8, "weights": {"W": Group("orthogonal", 2)}}


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Layout(replicas=8, inputs=Group("consecutive", 3)), "Groups of 3 for inputs do not divide 8 replicas"),
        (lambda: Layout(iterations=4, outputs=3), "every 3 do not divide 4"),
        (lambda: Layout(reduction="avg"), "one of mean, sum"),
        (lambda: Group("orthogonal"), "at least 1, not None"),
        (lambda: step(Layout(replicas=8, weights={"W": Group("orthogonal", 4)})), r"\[4, 40, 14\].* first axis of 2"),
        (lambda: step(Layout(replicas=8, weights={"V": Group("none")})), "Nearest: W"),
        (lambda: step(Layout(**SHARDED, accumulate=2)), "batch of 24 .* multiple of 16"),
        (lambda: step(Layout(**SHARDED), torch.optim.RMSprop), "do not know RMSprop"),
        (lambda: step(Layout(**SHARDED), torch.optim.Adam, amsgrad=True), "amsgrad"),
    ],
)
def test_mistakes_are_told_with_their_numbers(attempt, message):
    with pytest.raises(UserError, match=message):
        attempt()
