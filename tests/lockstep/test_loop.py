"""The loop against a plain PyTorch loop, and how it ends."""

import math
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests import library
from tests.library import seeded, trained
from tests.support import MLP, PLAIN_SGD, VIT, advance, distance, rows, run, same_bits, updates, weights

# Adam's eps is large and its L2 term small, or it turns rounding noise into whole steps: torch's fused and plain Adam
# then differ by 1e-3 themselves.
OPTIMIZERS = {
    PLAIN_SGD: lambda p: torch.optim.SGD(p, 0.1),
    "optimizer=sgd optimizer.lr=0.05 optimizer.nesterov=true optimizer.weight_decay=0.1": lambda p: torch.optim.SGD(
        p, 0.05, momentum=0.9, nesterov=True, weight_decay=0.1
    ),
    "optimizer=sgd optimizer.lr=0.05 optimizer.momentum=0.5": lambda p: torch.optim.SGD(p, 0.05, momentum=0.5),
    "optimizer=adam optimizer.lr=0.01 optimizer.weight_decay=0.001 optimizer.eps=1e-5": lambda p: torch.optim.Adam(
        p, 0.01, weight_decay=0.001, eps=1e-5
    ),
    "optimizer=adamw optimizer.lr=0.01 optimizer.weight_decay=0.1 optimizer.beta1=0.8 optimizer.eps=1e-5": lambda p: (
        torch.optim.AdamW(p, 0.01, (0.8, 0.999), weight_decay=0.1, eps=1e-5)
    ),
}


def plain_loop(create, loader, make_optimizer, steps, factor=lambda _: 1, clip=None, smoothing=0.0, ema=None):
    """Returns the initial weights, the final ones and each step's loss. Only the batches are ours."""
    model = seeded(create)
    before, losses = {name: t.clone() for name, t in model.state_dict().items()}, []
    optimizer = make_optimizer(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    if ema:
        average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(ema))
        average.update_parameters(model)
    for step in range(1, steps + 1):
        inputs, labels = loader.batch(step).member(0)
        loss = F.cross_entropy(model(inputs), labels, label_smoothing=smoothing)
        optimizer.zero_grad()
        loss.backward()
        if clip:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
        if ema:
            average.update_parameters(model)
    return before, (average.module if ema else model).state_dict(), losses


def assert_same_training(final, logged, before, after, losses):
    assert distance(*({name: of[name] - before[name] for name in before} for of in (final, after))) < 2e-5
    assert logged == pytest.approx(losses, rel=1e-4)


def assert_run_follows(overrides, *expected):
    run(f"{overrides} train.log_every=1")
    assert_same_training(weights("run"), [row["train/loss"] for row in rows("run")], *expected)


def assert_engine_follows(model, make_optimizer, factor=lambda _: 1, **options):
    built = trained(model, lambda own: make_optimizer(own.parameters()), epochs=2, **options)
    logged = [advance(built, 1, step)["train/loss"][0].item() for step in range(1, 11)]
    final = {name: members[0] for name, members in built.engine.weights().items()}
    assert_same_training(final, logged, *plain_loop(model, built.loader, make_optimizer, 10, factor))


engines = pytest.mark.parametrize("functional", [False, True], ids=["plain", "functional"])


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_run_equals_a_plain_loop(optimizer):
    expected = plain_loop(library.MLP, trained().loader, OPTIMIZERS[optimizer], steps=10)
    assert_run_follows(f"{MLP} {optimizer} train.epochs=2", *expected)


@engines
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("model", [library.MLP, library.LENET, library.VIT], ids=["mlp", "lenet", "vit"])
def test_an_engine_equals_a_plain_loop(model, optimizer, functional):
    assert_engine_follows(model, OPTIMIZERS[optimizer], functional=functional)


@engines
def test_a_schedule_scales_each_groups_own_rate(functional):
    def two_rates(parameters):
        first, *others = parameters
        return torch.optim.SGD([{"params": [first], "lr": 0.01}, {"params": others}], 0.1, momentum=0.5)

    assert_engine_follows(library.MLP, two_rates, lambda t: 1 - t / 10, decay="linear", functional=functional)


@pytest.mark.parametrize(
    ("schedule", "factor"),
    [
        ("schedule.warmup_steps=4 schedule.warmup=log", lambda t: math.log(t + 1) / math.log(4) if t < 4 else 1),
        (
            "schedule=cosine schedule.warmup_steps=4",
            lambda t: (t + 1) / 4 if t < 4 else (1 + math.cos(math.pi * (t - 4) / 8)) / 2,
        ),
        ("schedule=linear", lambda t: 1 - t / 12),
    ],
)
def test_equals_a_plain_loop_with_schedule_clipping_smoothing_ema_and_a_short_batch(schedule, factor):
    extras = "train.clip_norm=0.2 train.label_smoothing=0.1 train.ema=0.7 train.batch_size=12 train.epochs=3"
    expected = plain_loop(library.MLP, trained(batch_size=12).loader, OPTIMIZERS[PLAIN_SGD], 12, factor, 0.2, 0.1, 0.7)
    assert_run_follows(f"{MLP} {PLAIN_SGD} {schedule} {extras}", *expected)


@pytest.mark.parametrize("options", [{}, {"functional": True}, {"members": 2}], ids=["plain", "functional", "stack"])
def test_frozen_unused_and_tied_parameters_follow_a_plain_loop(options):
    assert_engine_follows(library.AWKWARD, next(OPTIMIZERS[key] for key in OPTIMIZERS if "nesterov" in key), **options)


@pytest.mark.parametrize("members", [1, 2])
def test_ten_samples_in_micro_batches_of_four_equal_one_batch_of_ten(members):
    build = partial(trained, library.MLP, library.PLAIN_SGD, members, data=library.images(22), batch_size=12)
    assert build().loader.batch(2).shard.total == 10
    assert distance(updates(build(accumulate=3), 2), updates(build(), 2)) < 1e-6


@pytest.mark.parametrize("members", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_evaluating_and_logging_change_nothing(members):
    base = f"{VIT} model.backbone=[4] model.dropout=0.2 precision=fp8 train.epochs=2 ensemble.size={members}"
    run(f"{base} train.log_every=100", "quiet")
    run(f"{base} train.eval_every=1 train.log_every=1", "watched")
    assert len(rows("quiet")) == 1 and len(rows("watched")) == 10  # noqa: PT018
    assert same_bits(*(load_file(f"{name}/checkpoints/step-000000010.safetensors") for name in ("quiet", "watched")))


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint():
    result = run(f"{MLP} {PLAIN_SGD} optimizer.lr=1e4 optimizer.weight_decay=1 train.checkpoint_every=1")
    assert result["status"] == "diverged"
    assert f"Diverged at step {result['steps']}: the " in result["error"]
    assert not Path("run/model.safetensors").exists()
    newest = max(Path("run/checkpoints").iterdir())
    assert newest.name == f"step-{result['steps'] - 1:09d}.safetensors"
    assert all(tensor.isfinite().all() for tensor in load_file(newest).values())


def test_an_overflow_in_the_last_update_is_a_divergence_too():
    result = run(f"{MLP} {PLAIN_SGD} optimizer.lr=1e30 train.max_steps=1")
    assert result["status"] == "diverged"


def test_the_gate_judges_the_final_test_accuracy():
    result = run(f"{MLP} train.max_steps=1 train.min_accuracy=0.99")
    assert result["status"] == "failed"
    assert "train.min_accuracy" in result["error"]
    assert run(f"{MLP} train.min_accuracy=0.6")["status"] == "finished"


def test_no_steps_save_the_initial_weights():
    assert run(f"{MLP} train.max_steps=0 seed=3")["steps"] == 0
    assert same_bits(weights("run"), seeded(library.MLP, 3).state_dict())


def test_the_best_weights_are_chosen_on_validation_data():
    base = f"{MLP} data.val_fraction=0.3 metric=loss optimizer.lr=0.3 train.eval_every=1 train.epochs=4"
    result = run(base)
    by_val, by_test = (min(rows("run"), key=lambda row: row[f"{split}/loss"])["step"] for split in ("val", "test"))
    assert result["best"]["step"] == by_val
    assert by_val not in (by_test, result["steps"]), "the case must tell the three apart"
    run(f"{base} train.max_steps={by_val}", "short")
    assert same_bits(weights("run", "best"), weights("short"))
