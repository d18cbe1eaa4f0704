"""`make test-gpu`. Each test skips where there is no CUDA device, or none with FP8 products."""

import pytest
import torch

from tests.lockstep.precision.layer import CURRENT, DELAYED, operands, through
from tests.support import LENET, MLP, PLAIN_SGD, VIT, advance, distance, run, same_bits, training, updates, weights

pytestmark = pytest.mark.gpu
CUDA = "accelerator=cuda"


@pytest.fixture
def fp8_gpu():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs compute capability 9.0")


def on_cpu(tensors):
    return {name: tensor.cpu() for name, tensor in tensors.items()}


@pytest.mark.parametrize("members", [1, 3])
@pytest.mark.parametrize("model", [MLP, LENET, VIT], ids=["mlp", "lenet", "vit"])
def test_fp32_equals_the_cpu(model, members):
    base = f"{model} {PLAIN_SGD} ensemble.size={members} data.crop=1 data.mixup=0.2"
    assert distance(on_cpu(updates(training(f"{base} {CUDA}"), 5)), updates(training(base), 5)) < 1e-4


@pytest.mark.usefixtures("fp8_gpu")
@pytest.mark.parametrize("rows", [1, 7, 16, 17, 257])
@pytest.mark.parametrize("recipe", [DELAYED, CURRENT], ids=["delayed", "current"])
def test_real_products_equal_emulated_ones(recipe, rows):
    x, w, g = (t.cuda() for t in operands(rows, sizes=(rows, 70, 10)))
    scales = torch.stack([100 / t.abs().max() for t in (x, w, g)])
    real, emulated = (through(recipe, x, w, g, scales, emulated) for emulated in (False, True))
    # Tensor cores keep about 14 bits in a partial sum. FP8's own error is 4e-2.
    assert max(distance(a, b) for a, b in zip(real[:3], emulated[:3], strict=True)) < 2e-3


@pytest.mark.usefixtures("fp8_gpu")
@pytest.mark.parametrize("compile", ["false", "true"])
@pytest.mark.parametrize("precision", ["fp8", "fp8_current", "fp8_rowwise", "mxfp8", "fp8 precision.level=O3"])
def test_real_training_is_nearer_to_its_emulation_than_to_bf16(precision, compile):
    if precision == "mxfp8" and torch.cuda.get_device_capability() < (10, 0):
        pytest.skip("needs compute capability 10.0")
    base = f"{VIT} {CUDA} optimizer.eps=1 optimizer.lr=0.1"
    real = training(f"{base} precision={precision} train.compile={compile}")
    assert (real.facts["precision"]["backend"], real.facts["precision"]["around"]) == ("torch", "bf16")
    ours, emulated = updates(real, 2), updates(training(f"{base} precision={precision} precision.backend=emulated"), 2)
    assert distance(ours, emulated) < distance(ours, updates(training(f"{base} precision=bf16"), 2))


@pytest.mark.parametrize("members", [1, 2])
@pytest.mark.parametrize("compile", ["false", "true"])
def test_a_step_never_waits_for_the_device(compile, members):
    options = f"precision=fp8 precision.loss_scale=dynamic train.clip_norm=1 train.ema=0.9 train.compile={compile}"
    built = training(f"{VIT} {CUDA} {options} ensemble.size={members}")
    advance(built, 2)
    batch = built.loader.batch(3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        built.engine.step(batch, 3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert built.engine.state()["steps"].tolist() == [3] * members


def test_a_run_resumes_bit_for_bit():
    base = f"{MLP} {CUDA} precision=fp8 model.dropout=0.2 train.epochs=4"
    run(base, "whole")
    run(f"{base} train.max_steps=7")
    run(base)
    assert same_bits(weights("run"), weights("whole"))
