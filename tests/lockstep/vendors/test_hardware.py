"""On the vendors' own hardware and software. Once a vendor is named, a missing stack fails and does not skip."""

import pytest

from tests.lockstep.vendors.checks import parity, resumes_exactly
from tests.support import LENET, MLP, VIT, distance, run, training, updates

MSAMP = f"{MLP} accelerator=cuda optimizer=adamw precision=fp8 precision.history=16"


@pytest.mark.vendor("te")
@pytest.mark.parametrize("model", [LENET, f"{VIT} model.width=64", f"{VIT} model.width=64 model.checkpointing=true"])
@pytest.mark.parametrize("precision", ["fp8", "fp8_current"])
def test_te_has_parity(model, precision):
    assert parity(f"{model} accelerator=cuda precision={precision} precision.backend=te").passed


@pytest.mark.vendor("te")
def test_te_resumes():
    assert resumes_exactly(f"{MLP} accelerator=cuda precision=fp8 precision.backend=te")


@pytest.mark.vendor("apex")
@pytest.mark.parametrize("optimizer", ["adam", "adamw", "lamb optimizer.max_weight_norm=null"])
def test_apex_has_parity_and_resumes(optimizer):
    overrides = f"{MLP} accelerator=cuda optimizer={optimizer} optimizer.backend=apex"
    assert parity(overrides).passed
    assert resumes_exactly(overrides)


@pytest.mark.vendor("msamp")
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_msamp_has_parity_and_resumes(level, python):
    overrides = f"{MSAMP} precision.level={level} precision.backend=msamp {python}"
    assert parity(overrides).passed
    assert resumes_exactly(overrides)


@pytest.mark.vendor("msamp")
def test_msamp_under_deepspeed_follows_o2_and_resumes(python):
    alone = f"{MSAMP} precision.level=O2 precision.backend=msamp {python}"
    sharded = f"{alone} precision.level=O3 engine=deepspeed"
    assert distance(updates(training(sharded), 3), updates(training(alone), 3)) < 0.2
    assert resumes_exactly(sharded)


@pytest.mark.vendor("npu")
@pytest.mark.parametrize("precision", ["fp32", "fp16_o2", "fp8"])
def test_npu_has_parity(precision):
    assert parity(f"{LENET} accelerator=npu optimizer=lamb precision={precision}").passed


@pytest.mark.vendor("npu")
def test_npu_skips_steps_that_overflow():
    built = training(f"{MLP} accelerator=npu precision=fp16 precision.initial_scale=16000000")
    assert built.engine.step(built.loader.batch(1), 1, observe=True)["train/skipped_steps"] == 1


@pytest.mark.vendor("mps")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp8"])
def test_mps_has_parity(precision):
    assert parity(f"{VIT} accelerator=mps precision={precision}").passed


@pytest.mark.vendor("ipu")
@pytest.mark.parametrize("overrides", [MLP, f"{LENET} layout.replicas=2 train.accumulate=2 optimizer=adamw"])
def test_ipu_has_parity_and_resumes(overrides, python):
    assert parity(f"{overrides} accelerator=ipu {python}").passed
    assert resumes_exactly(f"{overrides} accelerator=ipu {python}")


@pytest.mark.vendor("ipu")
def test_ipu_shards_equal_the_whole_product(python):
    assert run(f"experiment=ipu_replication accelerator=ipu {python}")["max_error"] < 1e-6
