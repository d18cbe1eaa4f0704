"""16-bit training, and the loss scale."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from lockstep.precision.half import LossScaling
from tests import support
from tests.library import ADAM, LENET, MLP, PLAIN_SGD, VIT, dynamic, precision, seeded, trained
from tests.support import advance, distance, run, same_bits, snapshot, updates


def native_update(model, batch, name):
    """One step of torch's own autocast, or of a real 16-bit model, under a loss scale of 1024."""
    inputs, targets = batch.member(0)
    dtype = torch.bfloat16 if name.startswith("bf16") else torch.float16
    if name.endswith("_o2"):
        logits = model.to(dtype)(inputs.to(dtype))
    else:
        with torch.autocast("cpu", dtype):
            logits = model(inputs)
    (F.cross_entropy(logits.float(), targets) * 1024).backward()
    return {key: -weight.grad.float()[None] / 1024 for key, weight in model.named_parameters()}


def with_static_scale(name, scale):
    return precision(name, loss_scaling=LossScaling(1 if name.startswith("bf16") else scale))


@pytest.mark.parametrize("name", ["bf16", "bf16_o2", "fp16", "fp16_o2"])
@pytest.mark.parametrize("model", [MLP, LENET], ids=["mlp", "lenet"])
@pytest.mark.parametrize("backend", ["emulated", "torch"])
def test_both_back_ends_follow_torchs_own_half_precision_far_closer_than_fp32_does(model, name, backend):
    build = partial(trained, model, partial(PLAIN_SGD, lr=1))
    half = build(precision=with_static_scale(name, 1024), backend=backend)
    expected = native_update(seeded(model), half.loader.batch(1), name)
    ours, exact = updates(half, 1), updates(build(), 1)
    if backend == "emulated":
        # torch's convolution on a CPU sums its gradients in 16 bits, unlike the hardware that is emulated.
        spared = ("conv1.weight", "conv1.bias", "conv2.weight")
        ours, exact, expected = ({k: t for k, t in of.items() if k not in spared} for of in (ours, exact, expected))
    assert distance(ours, expected) < distance(exact, expected) / 20


@pytest.mark.parametrize("name", ["bf16", "fp16", "fp16_o2"])
@pytest.mark.parametrize("backend", ["emulated", "torch"])
def test_the_vit_is_near_fp32_alone_stacked_and_checkpointed(name, backend):
    model = partial(VIT, backbone=[4])
    half = partial(trained, optimizer=PLAIN_SGD, precision=with_static_scale(name, 256), backend=backend)
    exact, alone = updates(trained(model, PLAIN_SGD), 1), updates(half(model), 1)
    ensemble = half(model, members=2)
    assert not ensemble.execution.in_turn
    stacked = {key: t[:1] for key, t in updates(ensemble, 1).items()}
    for update in (alone, stacked):
        assert 0 < distance(update, exact) < 4 * torch.finfo(torch.bfloat16 if name == "bf16" else torch.float16).eps
    assert same_bits(updates(half(partial(model, checkpointing=True)), 1), alone)


def test_a_dynamic_scale_follows_torchs_grad_scaler():
    scaling = LossScaling(2.0**10, dynamic=True, growth_interval=3)
    ours, theirs = scaling.start(torch.device("cpu")), torch.amp.GradScaler("cpu", 2.0**10, growth_interval=3)
    weight = torch.nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([weight], 0)
    for finite in torch.rand(60) > 0.2:
        optimizer.zero_grad()
        theirs.scale(weight * (1 if finite else torch.inf)).backward()
        theirs.step(optimizer)
        theirs.update()
        ours = scaling.after(ours, finite)
        assert ours.value == theirs.get_scale()


def test_hysteresis_forgives_one_overflow_until_the_next_growth():
    scaling = LossScaling(64, dynamic=True, growth_interval=2, hysteresis=2)
    scale, values = scaling.start(torch.device("cpu")), []
    for finite in (0, 1, 0, 0, 1, 1, 0, 0):
        scale = scaling.after(scale, torch.tensor(bool(finite)))
        values.append(scale.value.item())
    assert values == [64, 64, 32, 16, 16, 32, 32, 16]


@pytest.mark.parametrize("members", [1, 2])
@pytest.mark.parametrize(
    ("name", "around", "level"), [("fp16", None, None), ("fp16_o2", None, None), ("fp8", "fp16", "O3")]
)
def test_a_skipped_step_in_warm_up_moves_nothing_but_the_loss_scale(name, around, level, members):
    overflowing = precision(name, around, level, loss_scaling=dynamic(2**24))
    built = trained(MLP, partial(ADAM, lr=0.01), members, precision=overflowing, warmup_steps=100, ema=0.5)

    def rest():
        return snapshot({k: t for k, t in built.engine.state().items() if not k.startswith(("loss_scale", "steps"))})

    before, seen = rest(), advance(built, 2)
    assert seen["train/skipped_steps"].tolist() == [2] * members
    assert seen["train/loss_scale"].tolist() == [2**23] * members
    assert same_bits(rest(), before)
    seen = advance(built, 18, first=3)
    assert (seen["train/skipped_steps"] < 12).all()
    assert seen["train/lr"].tolist() == pytest.approx(((20 - seen["train/skipped_steps"]) * 1e-4).tolist())


@pytest.mark.parametrize("members", [1, 2])
def test_gradients_are_unscaled_before_they_are_clipped(members):
    build = partial(trained, MLP, PLAIN_SGD, members, clip_norm=0.1)
    assert distance(updates(build(precision=with_static_scale("fp16", 1024)), 1), updates(build(), 1)) < 2e-3


def test_a_static_scale_never_skips_so_an_overflow_is_a_divergence():
    result = run(f"{support.MLP} precision=fp16 precision.loss_scale=1e9")
    assert (result["status"], result["steps"]) == ("diverged", 1)
    assert "the gradient that reaches" in result["error"]
