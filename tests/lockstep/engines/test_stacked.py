"""Members are independent trainings."""

import re
import warnings
from functools import partial
from unittest import mock

import pytest
import torch

from lockstep.core.errors import UserError
from lockstep.data.augment import Augmentation
from lockstep.engines import memory
from lockstep.engines.stack import narrow
from lockstep.engines.stack.engine import StackedEngine
from lockstep.training.members import MemberFactory
from lockstep.training.setup import Job
from tests.custom_models import Branching, Small
from tests.library import (
    ADAM,
    ADAMW,
    AWKWARD,
    BLOCKS,
    CLASSES,
    LAMB,
    LENET,
    MLP,
    PLAIN_SGD,
    PRECISIONS,
    SGD,
    SHAPE,
    SPIRAL_MLP,
    VIT,
    dynamic,
    images,
    precision,
    spirals,
    trained,
)
from tests.support import advance, distance, run, same_bits, snapshot, training, updates, weights

BATCH_NORM = partial(MLP, batch_norm=True)
EVERYTHING = {
    "clip_norm": 0.5,
    "ema": 0.8,
    "decay": "cosine",
    "warmup_steps": 3,
    "augmentation": Augmentation(crop=1, mixup=0.4),
}


def stack(*arguments, **options):
    """Members that take turns would pass most of these tests too."""
    built = trained(*arguments, **options)
    assert isinstance(built.engine, StackedEngine), built.execution.in_turn
    return built


def member(tensors, k):
    return {name: tensor[k : k + 1] for name, tensor in tensors.items()}


# A larger eps keeps Adam and LAMB from making whole steps of the noise in attention's key bias.
@pytest.mark.parametrize(
    "optimizer", [SGD, partial(ADAMW, eps=1e-5), partial(LAMB, eps=1e-5)], ids=["sgd", "adamw", "lamb"]
)
@pytest.mark.parametrize(
    "model", [MLP, BATCH_NORM, LENET, VIT, AWKWARD], ids=["mlp", "batch-norm", "lenet", "vit", "own"]
)
def test_a_member_equals_its_solo_run(model, optimizer):
    ensemble = stack(model, optimizer, members=3, seed=5, **EVERYTHING)
    together = updates(ensemble, 20)
    for k in (0, 2):
        alone = updates(trained(model, optimizer, seed=ensemble.seeds[0][k], **EVERYTHING), 20)
        assert distance(member(together, k), alone) < 1e-4
        assert distance(member(together, 1), alone) > 0.01


def test_running_statistics_are_each_members_own():
    ensemble = stack(BATCH_NORM, members=2)
    alone = trained(BATCH_NORM, seed=ensemble.seeds[0][1])
    for built in (ensemble, alone):
        advance(built, 5)
    for name in ("running_mean", "running_var", "num_batches_tracked"):
        torch.testing.assert_close(
            *(built.engine.weights()[f"hidden.0.norm.{name}"][-1] for built in (ensemble, alone))
        )


@pytest.mark.parametrize("sampling", ["shared", "shuffle", "bootstrap", "kfold"])
def test_any_member_can_be_rerun_alone(sampling):
    together, alone = stack(members=3, sampling=sampling), trained(members=range(2, 3), sampling=sampling, folds=3)
    assert distance(member(updates(together, 12), 2), updates(alone, 12)) < 1e-5


LOW_PRECISIONS = {name: each for name, each in PRECISIONS.items() if name != "fp32"}
LOW_PRECISIONS["O3"] = precision("fp8", level="O3")


@pytest.mark.parametrize("chosen", LOW_PRECISIONS.values(), ids=LOW_PRECISIONS)
def test_a_member_equals_its_solo_run_in_every_precision(chosen):
    """One value that rounds the other way is far above 1e-4, so the yardstick is the precision's distance from fp32."""
    adam = partial(ADAM, eps=0.1, lr=0.05)
    ensemble = stack(MLP, adam, members=2, precision=chosen, backend="emulated")
    solo = partial(trained, MLP, adam, seed=ensemble.seeds[0][1], backend="emulated")
    alone = updates(solo(precision=chosen), 4)
    assert distance(member(updates(ensemble, 4), 1), alone) < distance(updates(solo(), 4), alone) / 10


def test_fp8_scales_are_each_members_own():
    ensemble = stack(members=2, precision="fp8")
    amax = ensemble.engine.weights()["head.weight"].abs().amax((1, 2))
    advance(ensemble, 1)
    scales = ensemble.engine.state()["history/scales"]
    assert scales[:, 1, 1].tolist() == pytest.approx((448 / amax).tolist())
    assert (scales[0, 1] != scales[1, 1]).all()


@pytest.mark.parametrize("chosen", ["fp32", "fp16", pytest.param(precision("fp8", level="O2"), id="O2")])
@pytest.mark.parametrize("optimizer", [ADAMW, LAMB], ids=["adamw", "lamb"])
def test_a_member_that_blows_up_is_frozen_and_the_others_do_not_change_by_a_bit(optimizer, chosen):
    calm, hit = (
        stack(partial(BATCH_NORM, dropout=0.2), optimizer, 3, precision=chosen, **EVERYTHING) for _ in range(2)
    )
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
    built = stack(members=2, precision=precision("fp16", loss_scaling=dynamic(256)))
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
    inputs, labels, *_ = next(iter(training("data.test_size=50").loader.splits(50)["test"]()))
    hidden = (inputs.double() @ w["hidden.0.linear.weight"].mT + w["hidden.0.linear.bias"][:, None]).relu()
    vote = (hidden @ w["head.weight"].mT + w["head.bias"][:, None]).softmax(-1).mean(0)
    assert result["test"]["loss"] == pytest.approx(-vote[range(50), labels].log().mean().item(), rel=1e-4)


def test_dropout_masks_differ_between_steps_and_not_between_jobs_of_one_seed():
    built = stack(partial(MLP, dropout=0.5), jobs=[Job(partial(PLAIN_SGD, lr=0))] * 2, batch_size=40)
    first, second = (advance(built, 1, first=step)["train/loss"].tolist() for step in (1, 2))
    assert first[0] == first[1] != pytest.approx(second[0])


def test_no_operation_of_the_vit_falls_back_to_a_loop(capfd):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        noisy = partial(VIT, attention_dropout=0.1, drop_path=0.1)
        built = stack(noisy, ADAMW, members=2, precision=precision("fp8", include=BLOCKS))
        advance(built, 1)
        built.engine.predictor()(built.loader.batch(1).inputs[0])
    assert "batching rule" not in capfd.readouterr().err


def test_stepping_in_blocks_changes_nothing(monkeypatch):
    whole = stack(members=5)
    monkeypatch.setattr(memory, "_CPU_BLOCK_BYTES", 150_000)
    blocked = stack(members=5)
    assert [len(block.state.alive) for block in blocked.engine._blocks] == [2, 2, 1]
    assert distance(updates(blocked, 5), updates(whole, 5)) < 1e-6


NARROW = {
    "spirals": {
        "model": SPIRAL_MLP,
        "optimizer": partial(PLAIN_SGD, lr=0.2),
        "data": spirals(),
        "batch_size": 100,
        "sampling": "bootstrap",
    },
    "short-batch": {"model": partial(Small, SHAPE, CLASSES), "optimizer": LAMB, "data": images(44)},
}


@pytest.mark.parametrize("options", NARROW.values(), ids=NARROW)
@pytest.mark.slow
def test_the_compiled_fast_path_equals_the_eager_stack(options, monkeypatch):
    rewritten, rewrite = [], narrow.keep_members_last
    monkeypatch.setattr(narrow, "keep_members_last", lambda graph: rewritten.append(graph) or rewrite(graph))
    fast, eager = (stack(members=11, compile=choice, **options) for choice in (True, False))
    assert distance(updates(fast, 20), updates(eager, 20)) < 1e-5
    assert len(rewritten) == 1
    inputs = eager.loader.batch(1).inputs[0]
    torch.testing.assert_close(fast.engine.predictor()(inputs), eager.engine.predictor()(inputs))


@pytest.mark.slow
def test_a_compiled_stack_draws_new_noise_each_step_and_the_same_after_a_resume():
    mxfp4 = precision("mxfp4", include=("head",))
    built = stack(partial(MLP, dropout=0.3), ADAMW, members=2, precision=mxfp4, compile=True)
    assert built.execution.compiled
    start, batch = snapshot(built.engine.state()), built.loader.batch(1)
    ends = []
    for step in (1, 2, 1):
        built.engine.load(start)
        built.engine.step(batch, step)
        ends.append(snapshot(built.engine.weights()))
    assert same_bits(ends[0], ends[2])
    assert not same_bits(ends[0], ends[1])


def test_members_that_vmap_cannot_take_are_told_where_and_take_turns_as_their_solo_runs():
    build = partial(trained, partial(Branching, SHAPE, CLASSES), ADAMW, **EVERYTHING)
    ensemble = build(members=2)
    assert re.search(
        r"custom_models.py:\d+, `if x.mean\(\) > 0:` \(it reads a tensor's value", ensemble.execution.in_turn
    )
    advance(ensemble, 7)
    for k, seed in enumerate(ensemble.seeds[0]):
        alone = build(seed=seed)
        advance(alone, 7)
        assert same_bits(member(ensemble.engine.state(), k), alone.engine.state())


def test_an_ensemble_too_large_for_memory_is_refused_before_any_member_is_built(monkeypatch):
    monkeypatch.setattr("lockstep.training.assembly.member_seed", mock.Mock(side_effect=[0]))  # only the first's
    monkeypatch.setattr(MemberFactory, "start", None)
    with pytest.raises(UserError, match=r"2,000,000,000 members need about [\d,.]+ GiB.*room for about"):
        trained(members=2_000_000_000)
