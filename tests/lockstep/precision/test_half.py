"""16-bit training, and the loss scale."""

import pytest
import torch
import torch.nn.functional as F

from lockstep.precision.loss_scale import LossScaling
from tests.support import (
    LENET,
    MLP,
    PLAIN_SGD,
    VIT,
    advance,
    distance,
    plain_model,
    run,
    same_bits,
    snapshot,
    training,
    updates,
)


def native_update(overrides, precision):
    """One step of torch's own autocast, or of a real fp16 model, under a loss scale of 1024."""
    model = plain_model(overrides)
    inputs, targets = (t[0] for t in training(overrides).loader.batch(1)[:2])
    if precision == "fp16_o2":
        logits = model.half()(inputs.half())
    else:
        with torch.autocast("cpu", torch.bfloat16 if precision == "bf16" else torch.float16):
            logits = model(inputs)
    (F.cross_entropy(logits.float(), targets) * 1024).backward()
    return {name: -weight.grad.float()[None] / 1024 for name, weight in model.named_parameters()}


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp16_o2"])
@pytest.mark.parametrize("model", [MLP, LENET], ids=["mlp", "lenet"])
@pytest.mark.parametrize("backend", ["emulated", "torch"])
def test_both_back_ends_follow_torchs_own_half_precision_far_closer_than_fp32_does(model, precision, backend):
    base = f"{model} {PLAIN_SGD} optimizer.lr=1"
    scale = "" if precision == "bf16" else "precision.loss_scale=1024"
    expected = native_update(base, precision)
    ours = updates(training(f"{base} precision={precision} precision.backend={backend} {scale}"), 1)
    exact = updates(training(base), 1)
    if backend == "emulated":
        # torch's convolution on a CPU sums its gradients in 16 bits, unlike the hardware that is emulated.
        spared = ("conv1.weight", "conv1.bias", "conv2.weight")
        ours, exact, expected = ({k: t for k, t in of.items() if k not in spared} for of in (ours, exact, expected))
    assert distance(ours, expected) < distance(exact, expected) / 20


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp16_o2"])
@pytest.mark.parametrize("backend", ["emulated", "torch"])
def test_the_vit_is_near_fp32_alone_stacked_and_checkpointed(precision, backend):
    base = f"{VIT} {PLAIN_SGD} model.backbone=[4]"
    half = f"{base} precision={precision} precision.backend={backend}"
    half += "" if precision == "bf16" else " precision.loss_scale=256"
    exact, alone = updates(training(base), 1), updates(training(half), 1)
    stacked = {name: t[:1] for name, t in updates(training(f"{half} ensemble.size=2"), 1).items()}
    for update in (alone, stacked):
        assert (
            0 < distance(update, exact) < 4 * torch.finfo(torch.bfloat16 if precision == "bf16" else torch.float16).eps
        )
    assert same_bits(updates(training(f"{half} model.checkpointing=true"), 1), alone)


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
@pytest.mark.parametrize("precision", ["fp16", "fp16_o2", "fp8 precision.around=fp16 precision.level=O3"])
def test_a_skipped_step_in_warm_up_moves_nothing_but_the_loss_scale(precision, members):
    options = f"precision.initial_scale={2**24} schedule.warmup_steps=100 train.ema=0.5 ensemble.size={members}"
    built = training(f"{MLP} optimizer=adam optimizer.lr=0.01 precision={precision} {options}")

    def rest():
        return snapshot({k: t for k, t in built.engine.state().items() if not k.startswith(("loss_scale", "steps"))})

    before, seen = rest(), advance(built, 2)
    assert seen["train/skipped_steps"].tolist() == [2] * members
    assert seen["train/loss_scale"].tolist() == [2**23] * members
    assert same_bits(rest(), before)
    seen = advance(built, 18, first=3)
    assert (seen["train/skipped_steps"] < 12).all()
    assert seen["train/lr"].tolist() == pytest.approx(((20 - seen["train/skipped_steps"]) * 1e-4).tolist())


def test_gradients_are_unscaled_before_they_are_clipped():
    base = f"{MLP} {PLAIN_SGD} train.clip_norm=0.1"
    assert (
        distance(updates(training(f"{base} precision=fp16 precision.loss_scale=1024"), 1), updates(training(base), 1))
        < 2e-3
    )


def test_a_static_scale_never_skips_so_an_overflow_is_a_divergence():
    result = run(f"{MLP} precision=fp16 precision.loss_scale=1e9")
    assert (result["status"], result["steps"]) == ("diverged", 1)
    assert "the gradient that reaches" in result["error"]
