import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lockstep.core.errors import UserError
from lockstep.models.vit import Block
from lockstep.vendors import te
from tests.lockstep.vendors.checks import parity, resumes_exactly
from tests.support import LENET, MLP, PLAIN_SGD, VIT, advance, distance, same_bits, snapshot, training, updates

TE = "precision.backend=te"
WIDE = f"{VIT} model.width=32 {PLAIN_SGD}"


@pytest.fixture(autouse=True)
def stand_in(install, monkeypatch):
    install("te")
    monkeypatch.setattr(te, "DEVICE_TYPE", "cpu")


@pytest.fixture
def all_tokens(monkeypatch):
    """Our last block skips the tokens that the head does not read, and so would see other amaxes than theirs."""
    forward = Block.forward
    monkeypatch.setattr(Block, "forward", lambda block, x, wanted=None: forward(block, x)[:, :wanted])


def from_emulation(overrides, steps=2):
    return distance(updates(training(f"{overrides} {TE}"), steps), updates(training(overrides), steps))


@pytest.mark.parametrize(
    "overrides",
    [
        f"{WIDE} precision=fp8 precision.margin=1 train.accumulate=2",
        f"{WIDE} precision=fp8_current precision.format=e4m3 model.norm=rms model.qkv_bias=false model.activation=silu",
        f"{WIDE} precision=mxfp8 train.batch_size=32",
        f"{WIDE} precision=fp8 precision.exclude=[blocks.0.mlp.fc1] model.checkpointing=true",
        f"{LENET} {PLAIN_SGD} precision=fp8 precision.convolutions=false train.batch_size=7",
        f"{MLP} {PLAIN_SGD} precision=mxfp8 train.batch_size=1",
    ],
)
def test_updates_equal_the_emulations(overrides, all_tokens):
    assert from_emulation(overrides) < 1e-3


def test_delayed_scales_equal_the_emulations(all_tokens):
    theirs, ours = (training(f"{WIDE} precision=fp8 precision.history=4 {backend}") for backend in (TE, ""))
    seen = [advance(built, 3) for built in (theirs, ours)]
    assert seen[0].keys() == seen[1].keys()
    assert theirs.engine.state().keys() == ours.engine.state().keys()
    for key in ("history/scales", "history/amaxes"):
        torch.testing.assert_close(theirs.engine.state()[key], ours.engine.state()[key], rtol=1e-2, atol=0)
    assert theirs.execution.network.precision.backend == "te"


@pytest.mark.parametrize(
    "overrides", ["model.drop_path=0.5 model.attention_dropout=0.5", "precision.around=bf16 model.checkpointing=true"]
)
def test_parity_passes(overrides):
    assert parity(f"{WIDE} precision=fp8 {overrides} {TE}").passed


@pytest.mark.parametrize(
    "fault", [{"qkv_weight_interleaved": True}, {"self_attn_mask_type": "causal"}, {"attn_input_format": "sbhd"}]
)
def test_parity_finds_a_default_of_theirs_that_is_not_ours(fault, monkeypatch):
    import transformer_engine.pytorch as theirs

    layer = theirs.TransformerLayer
    monkeypatch.setattr(theirs, "TransformerLayer", lambda *sizes, **options: layer(*sizes, **options | fault))
    assert not parity(f"{WIDE} precision=fp8_current parity.steps=1 {TE}").passed


@pytest.mark.parametrize("noise", ["drop_path", "attention_dropout"])
def test_noise_reaches_their_layer(noise):
    quiet = f"{WIDE} precision=fp8_current {TE}"
    assert distance(updates(training(f"{quiet} model.{noise}=0.5"), 1), updates(training(quiet), 1)) > 1e-2


def test_resume_is_exact_and_evaluation_changes_nothing():
    overrides = f"{VIT} precision=fp8 model.drop_path=0.3 train.ema=0.5 {TE}"
    assert resumes_exactly(overrides)
    scored, left = training(overrides), training(overrides)
    for built in (scored, left):
        advance(built, 1)
    scored.engine.predictor()(100 * scored.loader.batch(1).inputs[0])
    for built in (scored, left):
        advance(built, 1, first=2)
    assert same_bits(scored.engine.state(), left.engine.state())


def test_a_skipped_step_leaves_the_scales():
    built = training(f"{MLP} precision=fp8 precision.loss_scale=dynamic precision.initial_scale=1e37 {TE}")
    before = snapshot(built.engine.state())["history/amaxes"]
    assert advance(built, 1)["train/skipped_steps"] == 1
    assert built.engine.state()["history/amaxes"].equal(before)


def test_torchs_own_recomputation_is_refused():
    built = training(f"{MLP} precision=fp8 {TE}")
    hidden = built.execution.network.model.hidden[0]
    hidden.forward = lambda x: checkpoint(nn.Sequential.forward, hidden, x, use_reentrant=False)
    with pytest.raises(UserError, match="torch's checkpoint"):
        built.engine.step(built.loader.batch(1), 1)


def test_what_it_cannot_run_is_refused(monkeypatch):
    import transformer_engine.pytorch as theirs

    with pytest.raises(UserError, match="multiples of 32, not 16 and 64"):
        training(f"{VIT} precision=mxfp8 {TE}")
    monkeypatch.setattr(theirs, "is_fp8_available", lambda return_reason: (False, "Capability 8.9 required."))
    with pytest.raises(UserError, match=r"Capability 8\.9 required"):
        training(f"{MLP} precision=fp8 {TE}")
    monkeypatch.setattr(te, "DEVICE_TYPE", "cuda")
    with pytest.raises(UserError, match="the device is cpu"):
        training(f"{MLP} precision=fp8 {TE}")
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", None)
    with pytest.raises(UserError, match=r"lockstep-lab\[te\].*precision.backend=auto"):
        training(f"{MLP} precision=fp8 {TE}")


@pytest.mark.slow
def test_under_deepspeed():
    overrides = f"{WIDE} precision=fp8 {TE}"
    assert distance(updates(training(f"{overrides} engine=deepspeed"), 3), updates(training(overrides), 3)) < 1e-3
