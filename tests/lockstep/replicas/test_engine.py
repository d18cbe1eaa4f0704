"""Layouts as config keys."""

import pytest
import torch

from lockstep import Layout, replicate
from lockstep.core.errors import UserError
from lockstep.core.world import ALONE
from tests.library import PLAIN_SGD, trained
from tests.ranks import lead, on_each
from tests.support import (
    MLP,
    cli,
    config,
    custom,
    distance,
    parity,
    plain_model,
    rows,
    run,
    same_bits,
    summary,
    training,
    updates,
    weights,
)

GEMM = "experiment=ipu_replication"
OTHER_WAY = "layout.inputs.kind=orthogonal layout.weights=[{name:W,kind:consecutive,size:2}]"
HEADS = f"{custom('Heads')} train.batch_size=20 layout.replicas=4"
HEADS += " layout.weights=[{name:head.weight,kind:orthogonal,size:2}]"


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("way", ["", OTHER_WAY], ids=["consecutive", "orthogonal"])
def test_the_experiment_equals_the_unsharded_run(ranks, way):
    found, whole = lead(ranks, run, f"{GEMM} {way}"), run("model=gemm", "whole")
    error = (torch.cat(list(weights("run")["W"]), dim=1) - weights("whole")["W"]).abs().max().item()
    assert found["max_error"] == error < 1e-6
    assert [row["train/loss"] for row in rows("run")] == pytest.approx(
        [r["train/loss"] for r in rows("whole")], abs=1e-6
    )
    assert (found["steps"], found["world_size"]) == (4, ranks)
    assert found["test"]["loss"] == pytest.approx(whole["test"]["loss"], abs=1e-6)


def test_max_error_shows_a_wrong_reduction():
    assert run(f"{GEMM} layout.reduction=sum")["max_error"] > 1e-3


@pytest.mark.slow
def test_the_experiment_under_torchrun():
    assert cli(f"{GEMM} launcher=torchrun output_dir=run").returncode == 0
    assert summary("run")["max_error"] < 1e-6


@pytest.mark.parametrize("outputs", ["all", "final", "sum", "2"])
def test_the_keys_do_what_the_python_api_does(outputs):
    keys = f"layout.iterations=4 layout.outputs={outputs} layout.reduction=sum layout.read_back=replica"
    overrides = f"{GEMM} data.size=96 train.max_steps=1 {keys}"
    run(overrides)
    model = plain_model(overrides)
    trainer = replicate(model, torch.optim.SGD(model.parameters(), 0.01), config(overrides).layout.built(1))
    _, losses = trainer(*training(overrides).loader.batch(1).member(0)[0])
    logged = [value for key, value in rows("run")[0].items() if key.startswith("replica/")]
    assert logged == pytest.approx(losses.view(-1, 8).T.flatten().tolist(), rel=1e-5)
    torch.testing.assert_close(weights("run", "model.replicas"), trainer.weights())


def updates_of(world, options):
    return updates(trained(optimizer=PLAIN_SGD, clip_norm=0.5, world=world, **options), 3)


@pytest.mark.parametrize("ranks", [1, 2])
def test_replicas_that_share_every_weight_are_data_parallelism(ranks):
    for update in on_each(ranks, updates_of, {"layout": Layout(replicas=4, accumulate=2), "accumulate": 2}):
        assert distance(update, updates_of(ALONE, {})) < 1e-5


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("options", ["optimizer=lamb train.clip_norm=0.1", "precision=bf16 layout.reduction=sum"])
def test_a_nested_sharded_weight_has_parity(ranks, options):
    report = on_each(ranks, parity, f"{HEADS} {options} parity.steps=2")[0]
    assert report.passed, report


@pytest.mark.slow
def test_a_layout_resumes_on_other_ranks():
    base = f"{HEADS} optimizer=adamw optimizer.eps=1e-3 train.epochs=3"
    run(base, "whole")
    for folder, ranks in (("same", 1), ("other", 2)):
        run(f"{base} train.max_steps=3", folder)
        lead(ranks, run, base, folder)
    assert same_bits(weights("same"), weights("whole"))
    assert distance(weights("other"), weights("whole")) < 1e-5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{GEMM} layout.replicas=6", "Groups of 4 for inputs do not divide 6"),
        (f"{GEMM} launcher=torchrun launcher.nproc=3", "8 replicas do not divide among 3 ranks"),
        (f"{GEMM} data.size=25", "A batch of 1 does not split"),
        (f"{GEMM} model.columns=10", "does not divide into 4 shards"),
        (f"{GEMM} layout.weights=[{{name:W}}]", "An entry of layout.weights needs a kind"),
        (f"{MLP} layout.replicas=2 layout.weights=[{{name:head.weight,kind:none}}]", r"\[4, 24\].* first axis of 2"),
        (f"{MLP} layout.reduction=sum", "layout.replicas=2"),
        ("layout.replicas=2", "ensemble.size=1"),
    ],
)
def test_mistakes(overrides, message):
    with pytest.raises(UserError, match=message):
        training(overrides)
