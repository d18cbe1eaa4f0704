"""`make test-gpu`. Each test skips where there is no CUDA device, or none with FP8 matmuls."""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import lockstep
from lockstep.data.augment import Augmentation
from lockstep.engines.compiling import compiled, missing_tool
from lockstep.experiments.builders.machine import build_device
from lockstep.optim import Muon
from lockstep.precision import RECIPES, scaled_mm
from lockstep.precision.matmuls import obstacle
from tests import support
from tests.library import ADAMW, BLOCKS, LAMB, LENET, MLP, PLAIN_SGD, VIT, dynamic, precision, trained
from tests.lockstep.precision.layer import CURRENT, DELAYED, operands, through
from tests.support import advance, distance, run, same_bits, updates, weights

pytestmark = pytest.mark.gpu


def on_gpu(*arguments, **options):
    """On the device that a config gets, which has TF32 off."""
    return trained(*arguments, device=build_device(support.config("accelerator=cuda").accelerator), **options)


@pytest.fixture
def fp8_gpu():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs compute capability 9.0")


def on_cpu(tensors):
    return {name: tensor.cpu() for name, tensor in tensors.items()}


@pytest.mark.parametrize("members", [1, 3])
@pytest.mark.parametrize("model", [MLP, LENET, VIT], ids=["mlp", "lenet", "vit"])
def test_fp32_equals_the_cpu(model, members):
    augmentation = Augmentation(crop=1, mixup=0.2)
    gpu, cpu = (build(model, PLAIN_SGD, members, augmentation=augmentation) for build in (on_gpu, trained))
    assert distance(on_cpu(updates(gpu, 5)), updates(cpu, 5)) < 1e-4


@pytest.mark.usefixtures("fp8_gpu")
@pytest.mark.parametrize("rows", [1, 7, 16, 17, 257])
@pytest.mark.parametrize("recipe", [DELAYED, CURRENT], ids=["delayed", "current"])
def test_real_matmuls_equal_emulated_ones(recipe, rows):
    x, w, g = (t.cuda() for t in operands(rows, sizes=(rows, 70, 10)))
    scales = torch.stack([100 / t.abs().max() for t in (x, w, g)])
    real, emulated = (through(recipe, x, w, g, scales, emulated) for emulated in (False, True))
    # Tensor cores keep about 14 bits in a partial sum. FP8's own error is 4e-2.
    assert max(distance(a, b) for a, b in zip(real[:3], emulated[:3], strict=True)) < 2e-3


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("members", [1, 2])
@pytest.mark.parametrize("name", ["fp8_current", "nvfp4"])
def test_emulation_through_bf16_matmuls_is_that_of_the_cpu(name, members, compile):
    options = {"members": members, "precision": name, "backend": "emulated"}
    gpu, cpu = on_gpu(MLP, PLAIN_SGD, compile=compile, **options), trained(MLP, PLAIN_SGD, **options)
    assert distance(on_cpu(updates(gpu, 1)), updates(cpu, 1)) < 1e-3


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_is_emulated_as_on_the_cpu(name):
    """One more rounding to bf16 would be an error of 1e-3."""
    tensors = operands(0, sizes=(40, 256, 144))
    gpu, cpu = (through(RECIPES[name], *(each.to(device) for each in tensors)) for device in ("cuda", "cpu"))
    assert max(distance(a.cpu(), b) for a, b in zip(gpu[:3], cpu[:3], strict=True)) < 1e-4


@pytest.mark.usefixtures("fp8_gpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["fp8_rowwise", "fp8_blockwise", "mxfp8"])
def test_real_matmuls_with_many_scales_give_other_types_than_bf16(name, dtype):
    if lack := obstacle(RECIPES[name].forward, torch.device("cuda"), dtype):
        pytest.skip(lack)
    x, w, g = (torch.randn(shape, device="cuda") for shape in ((130, 256), (144, 256), (130, 144)))
    real, emulated = (through(RECIPES[name], x.to(dtype), w, g, emulated=emulated) for emulated in (False, True))
    assert max(distance(a, b) for a, b in zip(real[:3], emulated[:3], strict=True)) < 2e-3


@pytest.mark.parametrize("accumulator", ["h100", "h100_fast", "ada"])
def test_a_gpu_emulates_an_accumulator_as_the_cpu_does(accumulator):
    a, b = (torch.randn(shape).to(torch.float8_e4m3fn) for shape in ((9, 300), (300, 7)))
    gpu, cpu = (scaled_mm(a.to(device), b.to(device), 0.3, 1.7, accumulator=accumulator) for device in ("cuda", "cpu"))
    assert torch.equal(gpu.cpu(), cpu)


GPT = "data=text data.path=text.txt data.context=16 train.batch_size=4 model=gpt model.width=32 model.depth=1"
EXPERTS = "model.experts=4 precision=fp8_rowwise"
FEATURES = {
    "attention": "precision=fp8_current precision.attention=true",
    "experts": EXPERTS,
    "grouped": f"{EXPERTS} precision.grouped_kernel=true",
    "fast": "precision=fp8_current precision.accumulator=h100_fast",
}


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("feature", FEATURES)
def test_a_gpt_is_nearer_to_its_emulation_than_to_bf16(feature, compile):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs compute capability 9.0")
    Path("text.txt").write_text("to be, or not to be, that is the question\n" * 100)
    base = f"{GPT} {support.PLAIN_SGD} accelerator=cuda"

    def update(overrides):
        built = support.training(f"{base} {overrides}")
        before = support.snapshot(built.engine.weights())
        built.engine.step(built.loader.batch(1), 1)  # which logs nothing, and so takes the usual path
        return {name: weight - before[name] for name, weight in built.engine.weights().items()}

    ours = update(f"{FEATURES[feature]} precision.backend=torch train.compile={compile}")
    emulated = update(f"{FEATURES[feature]} precision.backend=emulated precision.grouped_kernel=false")
    in_bf16 = update(f"precision=bf16 model.experts={4 * (EXPERTS in FEATURES[feature])}")
    assert distance(ours, emulated) < distance(ours, in_bf16)


@pytest.mark.parametrize("optimizer", [LAMB, partial(Muon, lr=0.02, bf16=False)], ids=["lamb", "muon"])
def test_lamb_and_muon_step_as_on_the_cpu(optimizer):
    assert distance(on_cpu(updates(on_gpu(MLP, optimizer), 3)), updates(trained(MLP, optimizer), 3)) < 1e-3


@pytest.mark.usefixtures("fp8_gpu")
@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("name", "level"),
    [*((name, None) for name in ("fp8", "fp8_current", "fp8_rowwise", "fp8_blockwise", "mxfp8")), ("fp8", "O3")],
)
def test_real_training_is_nearer_to_its_emulation_than_to_bf16(name, level, compile):
    build = partial(on_gpu, VIT, partial(ADAMW, eps=1, lr=0.1))
    quantized = precision(name, around="bf16", level=level, include=BLOCKS)
    settled = quantized.on(torch.device("cuda"))
    if lack := settled.reason or (compile and missing_tool(settled)):
        pytest.skip(lack)
    real = build(precision=quantized, compile=compile)
    assert real.execution.network.precision.backend == "torch"
    ours, emulated = updates(real, 2), updates(build(precision=quantized, backend="emulated"), 2)
    assert distance(ours, emulated) < distance(ours, updates(build(precision="bf16"), 2))


@pytest.mark.usefixtures("fp8_gpu")
@pytest.mark.parametrize("name", ["fp8_current", "fp8_blockwise"])
def test_a_compiled_model_in_a_users_loop_stays_in_bf16_and_gets_the_eager_gradients(name):
    if lack := missing_tool(precision(name, around="bf16").on(torch.device("cuda"))):
        pytest.skip(lack)
    model = lockstep.quantize(nn.Sequential(nn.Linear(640, 257), nn.Linear(257, 8)).cuda(), name, exclude=["1"])
    x, gradients = torch.randn(130, 640, device="cuda"), []
    for forward in (compiled(model), model):
        with torch.autocast("cuda", torch.bfloat16):
            y = forward(x)
        assert y.dtype == torch.bfloat16
        gradients += torch.autograd.grad(y.float().square().sum(), model[0].weight)
    # A few values may round the other way. FP8's own error is 4e-2.
    assert distance(*gradients) < 1e-2


@pytest.mark.usefixtures("fp8_gpu")
def test_a_config_gets_real_matmuls_with_bf16_around_them():
    chosen = support.facts(f"{support.VIT} accelerator=cuda precision=fp8")["precision"]
    assert (chosen["backend"], chosen["around"]) == ("torch", "bf16")


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("members", "level", "scaling"),
    [(1, None, dynamic()), (1, "O3", dynamic()), (2, None, dynamic())],
    ids=["plain", "level", "stack"],
)
def test_a_step_never_waits_for_the_device(members, level, scaling, compile):
    fp8 = precision("fp8", around="bf16", level=level, include=BLOCKS, loss_scaling=scaling)
    options = {"augmentation": Augmentation(1, True, 0.2), "clip_norm": 1, "ema": 0.9, "decay": "cosine"}
    built = on_gpu(VIT, ADAMW, members, precision=fp8, compile=compile, **options)
    advance(built, 2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        built.engine.step(built.loader.batch(3), 3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert built.engine.state()["steps"].tolist() == [3] * members


@pytest.mark.parametrize("model", [f"{support.MLP} model.dropout=0.2", support.VIT], ids=["mlp", "vit"])
def test_a_run_resumes_bit_for_bit(model):
    base = f"{model} accelerator=cuda precision=fp8 train.deterministic=true train.epochs=4"
    run(base, "whole")
    run(f"{base} train.max_steps=7")
    run(base)
    assert same_bits(weights("run"), weights("whole"))
