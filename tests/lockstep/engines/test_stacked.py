"""Members are independent trainings."""

import warnings

import pytest
import torch

from lockstep.core.errors import UserError
from lockstep.engines import memory, narrow
from tests.support import (
    LENET,
    MLP,
    PLAIN_SGD,
    VIT,
    advance,
    custom,
    distance,
    run,
    same_bits,
    snapshot,
    training,
    updates,
    weights,
)

BATCH_NORM = f"{MLP} model.batch_norm=true"
EVERYTHING = "train.clip_norm=0.5 train.ema=0.8 schedule=cosine schedule.warmup_steps=3 data.crop=1 data.mixup=0.4"


def member(tensors, k):
    return {name: tensor[k : k + 1] for name, tensor in tensors.items()}


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "lamb"])
@pytest.mark.parametrize(
    "model", [MLP, BATCH_NORM, LENET, VIT, custom("Awkward")], ids=["mlp", "batch-norm", "lenet", "vit", "own"]
)
def test_a_member_equals_its_solo_run(model, optimizer):
    # A larger eps keeps Adam and LAMB from making whole steps of the noise in attention's key bias.
    base = f"{model} optimizer={optimizer} {EVERYTHING}" + (" optimizer.eps=1e-5" if optimizer != "sgd" else "")
    ensemble = training(f"{base} ensemble.size=3 seed=5")
    together = updates(ensemble, 20)
    for k in (0, 2):
        alone = updates(training(f"{base} seed={ensemble.seeds[0][k]}"), 20)
        assert distance(member(together, k), alone) < 1e-4
        assert distance(member(together, 1), alone) > 0.01


def test_running_statistics_are_each_members_own():
    ensemble = training(f"{BATCH_NORM} ensemble.size=2")
    alone = training(f"{BATCH_NORM} seed={ensemble.seeds[0][1]}")
    for built in (ensemble, alone):
        advance(built, 5)
    for name in ("running_mean", "running_var", "num_batches_tracked"):
        torch.testing.assert_close(
            *(built.engine.weights()[f"hidden.0.norm.{name}"][-1] for built in (ensemble, alone))
        )


@pytest.mark.parametrize("sampling", ["shared", "shuffle", "bootstrap", "kfold"])
def test_any_member_can_be_rerun_alone(sampling):
    base = f"{MLP} ensemble.size=3 ensemble.sampling={sampling}"
    assert distance(member(updates(training(base), 12), 2), updates(training(f"{base} ensemble.member=2"), 12)) < 1e-5


@pytest.mark.parametrize(
    "precision",
    [
        "bf16",
        "fp16",
        "fp16_o2",
        "fp8",
        "fp8_current",
        "fp8_rowwise",
        "mxfp8",
        "mxfp4 precision.stochastic_rounding=false",
        "fp8 precision.level=O3",
    ],
)
def test_a_member_equals_its_solo_run_in_every_precision(precision):
    """One value that rounds the other way is far above 1e-4, so the yardstick is the precision's distance from fp32."""
    base = f"{MLP} optimizer=adam optimizer.eps=0.1 optimizer.lr=0.05"
    ensemble = training(f"{base} precision={precision} ensemble.size=2")
    base += f" seed={ensemble.seeds[0][1]}"
    alone = updates(training(f"{base} precision={precision}"), 4)
    assert distance(member(updates(ensemble, 4), 1), alone) < distance(updates(training(base), 4), alone) / 10


def test_fp8_scales_are_each_members_own():
    ensemble = training(f"{MLP} precision=fp8 ensemble.size=2")
    amax = ensemble.engine.weights()["head.weight"].abs().amax((1, 2))
    advance(ensemble, 1)
    scales = ensemble.engine.state()["history/scales"]
    assert scales[:, 1, 1].tolist() == pytest.approx((448 / amax).tolist())
    assert (scales[0, 1] != scales[1, 1]).all()


@pytest.mark.parametrize("precision", ["fp32", "fp16", "fp8 precision.level=O2"])
@pytest.mark.parametrize("optimizer", ["adamw", "lamb"])
def test_a_member_that_blows_up_is_frozen_and_the_others_do_not_change_by_a_bit(optimizer, precision):
    overrides = (
        f"{BATCH_NORM} model.dropout=0.2 optimizer={optimizer} precision={precision} {EVERYTHING} ensemble.size=3"
    )
    calm, hit = training(overrides), training(overrides)
    advance(calm, 8)
    advance(hit, 3)
    state = snapshot(hit.engine.state())
    state["weights/hidden.0.norm.bias"][1] = torch.inf
    hit.engine.load(state)
    advance(hit, 5, first=4)
    assert hit.engine.diverged_at().tolist() == [0, 4, 0]
    for k in (0, 2):
        assert same_bits(snapshot(hit.engine.state(), k), snapshot(calm.engine.state(), k))
    state["alive"][1] = False
    assert same_bits(snapshot(hit.engine.state(), 1), snapshot(state, 1))


def test_a_loss_scale_backs_off_for_one_member_alone():
    built = training(f"{MLP} precision=fp16 precision.initial_scale=256 ensemble.size=2")
    state = snapshot(built.engine.state())
    state["loss_scale/value"][1] = 2**24
    built.engine.load(state)
    seen = advance(built, 2)
    assert seen["train/skipped_steps"].tolist() == [0, 2]
    assert seen["train/loss_scale"].tolist() == [256, 2**23]


def test_diverged_members_are_reported_and_left_out_of_the_vote():
    result = run("optimizer.lr=1e6 train.epochs=30 data.test_size=50")
    lost = [k for k, each in enumerate(result["members"]) if each["status"] == "diverged"]
    assert 0 < len(lost) < 16
    assert "is not finite" in result["members"][lost[0]]["error"]
    assert result["status"] == "finished"

    w = {name: t[[k for k in range(16) if k not in lost]].double() for name, t in weights("run").items()}
    inputs, labels, _ = next(iter(training("data.test_size=50").loader.splits(50)["test"]()))
    hidden = (inputs.double() @ w["hidden.0.linear.weight"].mT + w["hidden.0.linear.bias"][:, None]).relu()
    vote = (hidden @ w["head.weight"].mT + w["head.bias"][:, None]).softmax(-1).mean(0)
    assert result["test"]["loss"] == pytest.approx(-vote[range(50), labels].log().mean().item(), rel=1e-4)


def test_dropout_masks_differ_between_members_and_between_steps():
    twins = [f"{MLP} {PLAIN_SGD} optimizer.lr=0 train.batch_size=40"] * 2
    assert len(set(advance(training(*twins), 1)["train/loss"].tolist())) == 1
    built = training(*(f"{twin} model.dropout=0.5" for twin in twins))
    assert len({*advance(built, 1)["train/loss"].tolist(), *advance(built, 1, first=2)["train/loss"].tolist()}) == 4


def test_no_operation_of_the_vit_falls_back_to_a_loop(capfd):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        built = training(f"{VIT} model.attention_dropout=0.1 model.drop_path=0.1 precision=fp8 ensemble.size=2")
        advance(built, 1)
        built.engine.predictor()(built.loader.batch(1).inputs[0])
    assert "batching rule" not in capfd.readouterr().err


def test_stepping_in_blocks_changes_nothing(monkeypatch):
    whole = training(f"{MLP} ensemble.size=5")
    monkeypatch.setattr(memory, "_CPU_BLOCK_BYTES", 150_000)
    blocked = training(f"{MLP} ensemble.size=5")
    assert [len(block.state.alive) for block in blocked.engine._blocks] == [2, 2, 1]
    assert distance(updates(blocked, 5), updates(whole, 5)) < 1e-6


@pytest.mark.parametrize("model", ["ensemble.sampling=bootstrap", f"{custom('Small')} optimizer=lamb data.size=44"])
def test_the_compiled_fast_path_equals_the_eager_stack(model, monkeypatch):
    rewritten, rewrite = [], narrow.keep_members_last
    monkeypatch.setattr(narrow, "keep_members_last", lambda graph: rewritten.append(graph) or rewrite(graph))
    fast, eager = (training(f"{model} ensemble.size=11 train.compile={choice}") for choice in ("true", "false"))
    assert distance(updates(fast, 20), updates(eager, 20)) < 1e-5
    assert len(rewritten) == 1
    inputs = eager.loader.batch(1).inputs[0]
    torch.testing.assert_close(fast.engine.predictor()(inputs), eager.engine.predictor()(inputs))


@pytest.mark.slow
def test_a_compiled_stack_draws_new_noise_each_step_and_the_same_after_a_resume():
    built = training(f"{VIT} model.depth=1 model.dropout=0.3 precision=mxfp4 ensemble.size=2 train.compile=true")
    start, batch = snapshot(built.engine.state()), built.loader.batch(1)
    ends = []
    for step in (1, 2, 1):
        built.engine.load(start)
        built.engine.step(batch, step)
        ends.append(snapshot(built.engine.weights()))
    assert same_bits(ends[0], ends[2])
    assert not same_bits(ends[0], ends[1])


def test_a_model_that_vmap_cannot_take_is_told_where():
    with pytest.raises(UserError, match=r"(?s)custom_models.py:\d+: if x.mean\(\) > 0:.*data-dependent control flow"):
        run(f"{custom('Branching')} ensemble.size=2")
    assert run(f"{custom('Branching')} train.max_steps=2", "alone")["status"] == "finished"


def test_an_ensemble_too_large_for_memory_is_refused_before_any_member_is_built(monkeypatch):
    monkeypatch.setattr("lockstep.experiments.builders.datasets.member_seed", None)
    with pytest.raises(UserError, match=r"2,000,000,000 members need about [\d,.]+ GiB.*room for about"):
        training("ensemble.size=2000000000")
