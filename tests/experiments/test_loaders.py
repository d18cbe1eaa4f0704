"""DataLoaders, streams, objectives and schedulers, each beside the plain loop that a user would write."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim import lr_scheduler
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
    random_split,
)

from lockstep import UserError, compare
from lockstep.core.batch import collated
from tests.ranks import lead, on_each
from tests.support import (
    MLP,
    PLAIN_SGD,
    advance,
    distance,
    parity,
    plain_model,
    rows,
    run,
    same_bits,
    training,
    weights,
)

pytestmark = pytest.mark.usefixtures("without_pages")

OWN = "tests.experiments.test_loaders"


def own(model, data, objective=None):
    further = f"objective._target_={OWN}.{objective}" if objective else ""
    return f"model=custom model._target_={OWN}.{model} data=custom data._target_={OWN}.{data} {further} {PLAIN_SGD}"


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(int(seed)))


def sentences(train):
    generator = torch.Generator().manual_seed(int(train))
    return [(torch.randint(1, 25, (6 + i % 7,), generator=generator) + 25 * (i % 2), i % 2) for i in range(44)]


def pad(samples):
    """It also sorts, so a label's place is known only from the batch."""
    ids, labels = zip(*sorted(samples, key=lambda sample: -len(sample[0])), strict=True)
    return pad_sequence(ids, batch_first=True), torch.tensor(labels)


def text(train):
    return DataLoader(sentences(train), 8, shuffle=train, collate_fn=pad, generator=torch.Generator().manual_seed(5))


def bag():
    return nn.Sequential(nn.EmbeddingBag(50, 8, padding_idx=0), nn.Linear(8, 2))


def classifying(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def tags(train):
    def collate(samples):
        ids = [ids for ids, _ in samples]
        return pad_sequence(ids, batch_first=True), pad_sequence([each % 3 for each in ids], True, -100)

    return DataLoader(sentences(train), 8, collate_fn=collate)


class Tagger(nn.Embedding):
    def __init__(self):
        super().__init__(50, 3)

    def forward(self, ids):
        return super().forward(ids).mT


def scenes(train):
    def scene(number):
        boxes = torch.tensor([[1.0, 2, 12, 14], [8, 4, 20, 18]])[: 1 + number % 2] + number % 3
        image = draw(3, 32, 28 + 4 * (number % 2), seed=number + 100 * train).sigmoid()
        return image, {"boxes": boxes, "labels": torch.ones(len(boxes), dtype=torch.int64)}

    return DataLoader(
        [scene(number) for number in range(6)], 3, collate_fn=lambda batch: tuple(zip(*batch, strict=True))
    )


def detector():
    from torchvision.models.detection import FCOS
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    backbone = nn.Conv2d(3, 32, 8, stride=8)
    backbone.out_channels = 32
    return FCOS(backbone, 2, min_size=32, max_size=32, anchor_generator=AnchorGenerator(((8,),), ((1.0,),)))


def detecting(model, batch):
    losses = model.train()(*batch)
    return {"loss": sum(losses.values()), **losses}


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(6, 8), nn.Linear(4, 6)


def noisy_points(train):
    return DataLoader(TensorDataset(draw(24, 6, seed=train), draw(24, 4, seed=2)), 8)


def elbo(model, batch):
    x, noise = batch
    mean, log_deviation = model.encode(x).chunk(2, -1)
    error = (model.decode(mean + log_deviation.exp() * noise) - x).square().mean()
    divergence = (mean.square() + (2 * log_deviation).exp() - 2 * log_deviation - 1).mean() / 2
    return {"loss": error + divergence, "error": error, "divergence": divergence}


class Graphs:
    def __init__(self, samples):
        self.nodes = torch.cat([nodes for nodes, _ in samples])
        self.edges = torch.block_diag(*(torch.ones(len(nodes), len(nodes)).triu(1) for nodes, _ in samples)).nonzero()
        self.graph = torch.cat([torch.full((len(nodes),), at) for at, (nodes, _) in enumerate(samples)])


def molecules(train):
    samples = [(draw(2 + i % 4, 3, seed=i + 50 * train), i / 20) for i in range(20)]
    return DataLoader(samples, 6, collate_fn=lambda batch: (Graphs(batch), torch.tensor([y for _, y in batch])))


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.head = nn.Linear(3, 5), nn.Linear(5, 1)

    def forward(self, graphs):
        sent = self.message(graphs.nodes).tanh()
        nodes = sent.index_add(0, graphs.edges[:, 1], sent[graphs.edges[:, 0]]) / 4
        return self.head(torch.zeros(int(graphs.graph[-1]) + 1, 5).index_add(0, graphs.graph, nodes))[:, 0]


def times(train):
    return DataLoader(draw(24, 1, seed=train), 8)


def small_net():
    return nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))


@torch.enable_grad()
def physics(model, t):
    u = model(t.requires_grad_())
    (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
    return (slope + u).square().mean() + (model(torch.zeros(1, 1)) - 1).square().mean()


class Endless(IterableDataset):
    def __init__(self, own_generator=True):
        self.generator = torch.Generator().manual_seed(3) if own_generator else None

    def __iter__(self):
        return ((torch.randn(4, generator=self.generator) + i % 2, i % 2) for i in itertools.count())


def stream(train):
    return DataLoader(Endless() if train else [(draw(4, seed=i), i % 2) for i in range(8)], 8)


def linear():
    return nn.Linear(4, 2)


WORKLOADS = {
    "text": (bag, text, None, classifying),
    "tags": (Tagger, tags, None, classifying),
    "detector": (detector, scenes, "detecting", lambda *given: detecting(*given)["loss"]),
    "vae": (Vae, noisy_points, "elbo", lambda *given: elbo(*given)["loss"]),
    "graphs": (GraphNet, molecules, None, lambda model, batch: F.mse_loss(model(batch[0]), batch[1])),
    "physics": (small_net, times, "physics", physics),
    "stream": (linear, stream, None, classifying),
}


def overrides_of(name):
    model, data, objective, _ = WORKLOADS[name]
    loss = "loss._target_=torch.nn.CrossEntropyLoss" if name == "tags" else ""
    return f"{own(model.__name__, data.__name__, objective)} {loss} optimizer.lr=0.02"


def by_hand(name, steps):
    make, data, _, loss = WORKLOADS[name]
    torch.manual_seed(0)
    model, loader = make(), data(True)
    start = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    for batch in itertools.islice((batch for _ in itertools.count() for batch in loader), steps):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    return start, model


@pytest.mark.parametrize(
    ("name", "ranks", "further"),
    [
        *((name, 1, "") for name in WORKLOADS),
        *((name, 1, "train.accumulate=2") for name in ("tags", "graphs", "stream")),
        ("vae", 1, "ensemble.size=2"),
        ("text", 2, "train.accumulate=2"),
        ("vae", 2, ""),
        ("tags", 2, "engine=fsdp"),
    ],
)
def test_it_makes_the_update_of_the_plain_loop(name, ranks, further):
    steps = 3 if name == "detector" else 8
    lead(ranks, run, f"{overrides_of(name)} {further} train.max_steps={steps}")
    start, model = by_hand(name, steps)
    found = {key: tensor[0] if "ensemble" in further else tensor for key, tensor in weights("run").items()}
    ours, theirs = ({key: of[key] - start[key] for key in start} for of in (found, model.state_dict()))
    assert distance(ours, theirs) < 1e-5


@pytest.mark.pages
def test_a_loaders_test_set_is_scored_as_by_hand(command):
    found = run(f"{overrides_of('text')} train.max_steps=8", page=True)["test"]
    inputs, labels = pad(sentences(False))
    outputs = by_hand("text", 8)[1](inputs)
    assert found["loss"] == pytest.approx(F.cross_entropy(outputs, labels).item(), rel=1e-5)
    assert (found["count"], found["accuracy"]) == (44, pytest.approx((outputs.argmax(1) == labels).float().mean()))
    assert command("evaluate run=run allow_custom=true output=scores.json")[0] == 0
    assert json.loads(Path("scores.json").read_text())["test"] == found


@pytest.mark.parametrize(("ranks", "further"), [(1, "train.accumulate=2"), (2, "")])
@pytest.mark.pages
def test_further_numbers_are_logged_scored_and_plotted(ranks, further):
    found = lead(ranks, run, f"{overrides_of('vae')} {further} train.max_steps=4 train.log_every=1", "run", ranks == 1)
    first = elbo(by_hand("vae", 0)[1], next(iter(noisy_points(True))))
    assert rows("run")[0]["train/divergence"] == pytest.approx(first["divergence"].item(), rel=1e-5)
    scores = elbo(by_hand("vae", 4)[1], noisy_points(False).dataset.tensors)
    assert found["test"] == pytest.approx({"count": 24} | {key: value.item() for key, value in scores.items()}, 1e-5)
    assert ranks > 1 or "<h3>divergence</h3>" in Path("run/report.html").read_text()


class OwnLosses(Vae):
    def forward(self, x):
        return elbo(self, (x, 0))


def points():
    return list(draw(40, 6))


def with_accuracy(model, batch):
    outputs = model(batch[0])
    summed = F.cross_entropy(outputs, batch[1], reduction="sum")
    return {"loss": (summed, len(outputs)), "accuracy": (outputs.argmax(1) == batch[1]).float().mean()}


def test_a_models_own_further_numbers_are_kept():
    found = run(f"{own('OwnLosses', 'points')} train.max_steps=2")["test"]
    assert found["loss"] == pytest.approx(found["error"] + found["divergence"])


@pytest.mark.parametrize("further", ["", "ensemble.size=2 train.accumulate=2", "precision=bf16", "precision=fp8"])
@pytest.mark.pages
def test_an_objective_on_built_in_data_equals_the_task(further):
    overrides = f"{MLP} train.epochs=1 {further}"
    task, objective = run(overrides, "task"), run(f"{overrides} objective._target_={OWN}.with_accuracy", page=True)
    assert distance(weights("run"), weights("task")) < 1e-6
    expected = task["test"].get("member_accuracy", {"mean": task["test"]["accuracy"]})["mean"]
    assert objective["test"]["accuracy"] == pytest.approx(expected)


def test_compare_takes_an_objective():
    model, wrong = plain_model(MLP), plain_model(MLP)
    batches = [(draw(8, 2, 8, 8), torch.arange(8) % 4)]
    assert compare(model, plain_model(MLP).double(), batches, objective=with_accuracy).passed
    wrong.head.bias.register_hook(lambda grad: 1.1 * grad)
    assert compare(model, wrong, batches, objective=with_accuracy).first.name == "head.bias"


class Jittered(Dataset):
    """Its transform is rare, and turns the label too."""

    def __len__(self):
        return 400

    def __getitem__(self, index):
        turned = int(torch.rand(()) < 0.02)
        return torch.tensor([index, turned, index % 2, 0.0]) / 400, index % 2 ^ turned


class Noisy(Dataset):
    @staticmethod
    def fixed(index):
        return draw(4, seed=index), index % 2

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return draw(4, seed=index) + torch.randn(4), index % 2


def with_workers(train, workers=0):
    return DataLoader(
        Noisy(), 8, num_workers=workers, sampler=SubsetRandomSampler(range(30) if train else range(30, 40))
    )


def test_a_rare_transform_is_drawn_afresh_in_each_epoch():
    def turned(overrides):
        loader = training(f"{own('linear', 'Jittered')} train.batch_size=400 {overrides}").loader
        batches = [loader.batch(step).member(0) for step in (1, 2, 1)]
        assert all(torch.equal(labels, (x[:, 1] != x[:, 2]).long()) for x, labels in batches)
        return [x[:, 1].nonzero().tolist() for x, _ in batches]

    first, second, again = turned("")
    assert first == again != second
    first, second, _ = turned("data.reading=once")
    assert first == second


@pytest.mark.parametrize(
    ("data", "other"),
    [
        ("Noisy train.batch_size=8", ""),
        ("with_workers", "+data.workers=2"),
        ("Endless +data.own_generator=false", ""),
        ("Noisy data.collate=torch.utils.data.default_collate train.batch_size=8 data.val_fraction=0.2", ""),
    ],
)
def test_random_data_resumes_in_mid_epoch_to_the_same_bits(data, other):
    overrides = own("linear", data)
    run(f"{overrides} {other} train.max_steps=11", "whole")
    run(f"{overrides} train.max_steps=6"), run(f"{overrides} train.max_steps=11")
    assert same_bits(weights("run"), weights("whole"))


class Cycling(IterableDataset):
    def __iter__(self):
        return ((torch.cat([torch.tensor([i]), draw(3, seed=i)]), i % 2) for i in itertools.cycle(range(6000)))


def test_a_stream_never_trains_on_what_is_held_out_of_it():
    built = training(f"{own('linear', 'Cycling')} train.batch_size=2500 train.max_steps=4")
    tested = {int(x) for batch in built.splits["test"]() for x in batch.inputs[:, 0]}
    trained = [int(x[0]) for step in range(1, 5) for x, _ in built.loader.batch(step).inputs.samples]
    assert (len(tested), len(set(trained)), tested & set(trained)) == (1000, 5000, set())


@pytest.mark.parametrize(
    ("name", "ranks", "further"), [("text", 2, ""), ("tags", 1, "train.accumulate=2 precision=mxfp8"), ("vae", 1, "")]
)
def test_parity_holds(name, ranks, further):
    model = f"model._target_={OWN}.wide_tagger" if name == "tags" else ""
    report = on_each(ranks, parity, f"{overrides_of(name)} {model} {further} parity.steps=2")[0]
    assert report.passed, report


class Transposed(nn.Sequential):
    def forward(self, ids):
        return super().forward(ids).mT


def wide_tagger():
    return Transposed(nn.Embedding(50, 32), nn.Linear(32, 3))


def test_a_verdict_and_a_fused_sweep_take_a_loader(command):
    overrides = f"{own('bag', 'sentences')} data.collate={OWN}.pad train.batch_size=8 train.epochs=2 accelerator=cpu"
    verdict = "verdict.parallel=false verdict.max_seeds=3 verdict.margin=0.01 launcher=fused"
    status, said = command(f"verdict {overrides} train.accumulate=1,2 {verdict} output_dir=v")
    assert status == 0, said
    run(f"{overrides} seed=1")
    assert same_bits(weights("run"), weights("v/2"))


def node_ids():
    return TensorDataset(torch.arange(100), torch.arange(100) % 3)


def table():
    return nn.Embedding(100, 3)


def test_lone_ids_reach_the_model_along_one_axis():
    assert advance(training(own("table", "node_ids")), 1)["train/loss"].isfinite()


def signs():
    return TensorDataset(draw(200, 4), (draw(200, 4)[:, 0] > 0).float())


def with_sigmoid():
    return nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())


def test_a_model_that_gives_probabilities_trains_with_their_loss():
    found = run(f"{own('with_sigmoid', 'signs')} loss._target_=torch.nn.BCELoss optimizer.lr=2")["test"]
    assert found["loss"] < 0.25


def test_a_models_file_needs_only_its_target(command):
    Path("configs/model").mkdir(parents=True)
    Path("configs/model/mine.yaml").write_text(f"_target_: {OWN}.linear\n")
    data = f"data=custom data._target_={OWN}.Noisy train.max_steps=1 accelerator=cpu"
    assert command(f"train --config-dir configs model=mine {data} output_dir=run")[0] == 0
    assert weights("run")["weight"].shape == (2, 4)


def test_the_schedule_of_a_stream_cannot_be_stretched():
    overrides = f"{own('linear', 'stream')} schedule.name=cosine"
    run(f"{overrides} train.max_steps=2")
    with pytest.raises(UserError, match=r"a cosine schedule over train\.max_steps=2"):
        run(f"{overrides} train.max_steps=4")


def scaled(model, batch, factor):
    return factor * classifying(model, batch)


def test_a_verdict_compares_no_other_objective_and_no_key_that_a_loader_ignores(command):
    verdict = "verdict accelerator=cpu verdict.parallel=false verdict.max_seeds=3 train.epochs=1"
    status, said = command(f"{verdict} {own('bag', 'text', 'scaled')} +objective.factor=1,0.5")
    assert (status, "differ in the loss that scores them" in said) == (2, True), said
    status, said = command(f"{verdict} {own('bag', 'text')} train.batch_size=8,64")
    assert (status, "train.batch_size=64 would change nothing" in said) == (2, True), said


class Marked(Dataset):
    """A sample shows its index, and draws its label."""

    def __len__(self):
        return 80

    def __getitem__(self, index):
        return torch.cat([torch.tensor([index]), torch.randn(3)]), int(torch.randint(2, ()))


class Generated(Marked):
    def __getitem__(self, index):
        return super().__getitem__(0)


class Short(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return (Noisy.fixed(i) for i in range(worker.id if worker else 0, 100, worker.num_workers if worker else 1))


def without_the_short_batch():
    return DataLoader(Short(), 32, drop_last=True)


def test_a_stream_that_samples_are_held_out_of_still_drops_its_last_batch():
    loader = training(own("linear", "without_the_short_batch")).loader
    assert (loader.steps_per_epoch, [loader.batch(step).shard.total for step in (1, 2, 3)]) == (2, [32, 32, 32])


def split_at_random(train):
    return random_split(Marked(), [60, 20])[not train]


def generated(train):
    return DataLoader(Generated(), 8)


def weighted():
    return DataLoader(Marked(), 8, sampler=WeightedRandomSampler([1.0, 3.0] * 40, 80))


def short():
    return DataLoader(Short(), 16)


@pytest.mark.parametrize(("data", "column"), [("split_at_random", 0), ("generated", 1), ("weighted", 0), ("short", 0)])
def test_no_scored_sample_is_trained_on(data, column):
    built = training(f"{own('linear', data)} train.epochs=3")
    scored = [batch.inputs[:, column] for batch in built.splits["test"]()]
    trained = [collated(*built.loader.batch(step).member(0))[0][:, column] for step in range(1, built.steps + 1)]
    assert len(torch.cat(scored)) >= 16
    assert not torch.isin(torch.cat(scored), torch.cat(trained)).any()


def sharded(train):
    return DataLoader(Short(), 16, num_workers=2) if train else stream(False)


class Unsized:
    def __iter__(self):
        return iter([[0, 1, 2], [3, 4], [5, 6, 7]])


def bucketed(train):
    return DataLoader(Noisy(), batch_sampler=Unsized()) if train else stream(False)


@pytest.mark.parametrize("data", [sharded, bucketed])
def test_an_epoch_has_the_loaders_own_batches(data):
    overrides = f"{own('linear', data.__name__)} data.duplicates=ignore"
    assert training(overrides).loader.steps_per_epoch == sum(1 for _ in data(True))


def one_at_a_time(train):
    return DataLoader(sentences(train), 1)


def test_samples_that_no_batch_could_hold_together_train_and_score_one_at_a_time():
    assert run(f"{own('bag', 'one_at_a_time')} train.max_steps=3")["test"]["count"] == 44


class Shuffled(IterableDataset):
    def __iter__(self):
        return map(Noisy.fixed, np.random.default_rng().permutation(5100).tolist())


def with_lengths(train):
    return DataLoader(sentences(train), 8, collate_fn=lambda batch: (*pad(batch), torch.tensor([9] * len(batch))))


def sees_padding():
    return nn.Sequential(nn.EmbeddingBag(50, 8), nn.Linear(8, 2))


def plateau(optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer)


def leaky(train):
    return DataLoader(TensorDataset(draw(40, 4), torch.arange(40) % 2), 8)


def summing(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum")


class Annealed:
    def __init__(self):
        self.calls = 0

    def __call__(self, model, batch):
        self.calls += 1
        return self.calls * classifying(model, batch)


CALLS = 0


def annealed(model, batch):
    global CALLS
    CALLS += 1
    return CALLS * classifying(model, batch)


def noisy_sum(model, batch):
    scores = model(batch[0])
    return F.cross_entropy(scores + 0.3 * torch.randn_like(scores), batch[1], reduction="sum")


def noisy_mean(model, batch):
    return noisy_sum(model, batch) / len(batch[1])


def test_noise_alone_does_not_keep_a_loss_from_being_split():
    assert advance(training(f"{own('bag', 'text', 'noisy_mean')} train.accumulate=2"), 1)["train/loss"].isfinite()


def unreduced(model, batch):
    return model(batch[0])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (own("linear", "Endless"), "train.max_steps"),
        (own("linear", "leaky"), "test samples are also in the train split"),
        (own("bag", "sentences"), "data.collate"),
        (f"{own('linear', 'Shuffled')} train.max_steps=1", "begins otherwise each time"),
        (own("bag", "with_lengths"), "last entry is not its label"),
        (f"{own('sees_padding', 'text')} train.accumulate=2", "ignore any padding"),
        (f"{MLP} data.val_fraction=0.2 schedule=custom schedule._target_={OWN}.plateau", "needs mode='max'"),
        (f"{own('bag', 'text')} train.batch_size=32", "its own batch size"),
        (f"{own('bag', 'text')} train.label_smoothing=0.1", "without train.label_smoothing"),
        (f"{own('bag', 'text', 'summing')} train.accumulate=2", "The objective cannot be split"),
        (own("bag", "text", "Annealed"), "The objective keeps a state: its calls"),
        (own("bag", "text", "annealed"), "The objective keeps a state: a variable.*allow_side_effects"),
        (f"{own('bag', 'text', 'noisy_sum')} train.accumulate=2", "The objective cannot be split"),
        (own("bag", "text", "unreduced"), r"gave a tensor shaped \[2, 2\]"),
        (f"{own('bag', 'text', 'summing')} metric=accuracy", "computes the loss and the scores itself"),
        (f"{MLP} schedule._target_=a.B", "Add schedule=custom"),
        (f"{MLP} schedule=custom schedule._target_=torch.optim.lr_scheduler.ReduceLROnPlateau", "no validation split"),
    ],
)
def test_mistakes(overrides, message):
    with pytest.raises(UserError, match=message):
        training(overrides)


SCHEDULERS = {
    "StepLR": ({"step_size": 1, "gamma": 0.5}, 4),
    "OneCycleLR": ({"max_lr": 0.3, "total_steps": 20}, 1),
    "ReduceLROnPlateau": ({"patience": 0, "threshold": 0.9}, 4),
}


@pytest.mark.parametrize(
    ("name", "ranks", "further"),
    [
        *((name, 1, "") for name in SCHEDULERS),
        ("ReduceLROnPlateau", 1, "ensemble.size=2"),
        ("OneCycleLR", 2, "engine=fsdp"),
    ],
)
def test_a_scheduler_is_followed_logged_and_resumed(name, ranks, further):
    arguments, every = SCHEDULERS[name]
    base = f"{MLP} data.val_fraction=0.2 metric=loss train.epochs=4 train.log_every=1"
    base += " optimizer.lr=0.1 optimizer.momentum=0.9"
    keys = " ".join(f"+schedule.{key}={value}" for key, value in arguments.items())
    overrides = f"{base} {further} schedule=custom schedule._target_=torch.optim.lr_scheduler.{name} {keys}"
    lead(ranks, run, f"{overrides} train.max_steps=10"), lead(ranks, run, overrides)

    built, model = training(base), plain_model(base)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler, rates = getattr(lr_scheduler, name)(optimizer, **arguments), []
    for step in range(1, 17):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.zero_grad()
        classifying(model, built.loader.batch(step).member(0)).backward()
        optimizer.step()
        if step % every == 0:
            (val,) = built.splits["val"]()
            scheduler.step(*[classifying(model, val).item()] * (name == "ReduceLROnPlateau"))
    assert [row["train/lr"] for row in rows("run")] == pytest.approx(rates)
    assert len(set(rates)) > 2
    found = {key: tensor[0] if "ensemble" in further else tensor for key, tensor in weights("run").items()}
    assert distance(found, model.state_dict()) < 1e-6


class Decaying(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.scheduler = lr_scheduler.StepLR(self, 3, 0.5)

    def step(self):
        super().step()
        self.scheduler.step()


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
def test_a_scheduler_inside_an_optimizer_is_logged_and_resumed():
    overrides = f"{MLP} optimizer=custom optimizer._target_={OWN}.Decaying optimizer.lr=0.4 train.log_every=1"
    run(f"{overrides} train.max_steps=4"), run(f"{overrides} train.max_steps=7")
    assert [row["train/lr"] for row in rows("run")] == pytest.approx([0.4] * 3 + [0.2] * 3 + [0.1])
