"""Steps on fake CUDA tensors. test_fake_cuda.py runs these in a process of their own."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

import lockstep
from lockstep.core.errors import UserError
from lockstep.data import cache
from lockstep.data.augment import Augmentation
from lockstep.data.dataset import RegressionTarget, Split
from lockstep.models import mlp, vit
from lockstep.optim import Muon
from lockstep.precision import Cast, Format, Recipe
from lockstep.precision.arithmetic import Arithmetic, Scaling
from lockstep.precision.policy import precision_named
from lockstep.precision.recipes import RECIPES
from lockstep.precision.stochastic import rounding_seed
from tests import fake_cuda, support
from tests.library import ADAMW, KINDS, LAMB, MLP, SGD, SHAPE, dynamic, images, precision, trained
from tests.support import advance, distance, snapshot, updates

CUDA = fake_cuda.DEVICE
AUGMENTATION = Augmentation(crop=1, flip=True, mixup=0.2)
SCALED = {"fp8", "fp8_current", "fp8_rowwise", "fp8_blockwise"}  # by an H100's own matmuls


def counted(built, step):
    """The operations of a step that logs nothing, with its batch. It must not make the host wait."""
    fake_cuda.operations.clear()
    fake_cuda.waits.clear()
    built.engine.step(built.loader.batch(step), step)
    assert not fake_cuda.waits
    return fake_cuda.operations.copy()


def on_cpu(tensors):
    return {name: tensor.cpu() for name, tensor in tensors.items()}


@pytest.mark.parametrize("members", [1, 2])
@pytest.mark.parametrize("name", KINDS)
def test_a_step_moves_the_weights_and_never_waits(name, members):
    chosen = precision_named(name, CUDA)
    chosen = replace(chosen, loss_scaling=dynamic(64.0)) if chosen.loss_scaling.dynamic else chosen
    options = {"augmentation": AUGMENTATION, "clip_norm": 1, "ema": 0.9, "decay": "cosine", "warmup_steps": 2}
    built = trained(MLP, ADAMW, members, precision=chosen, device=CUDA, **options)
    assert all(update.cpu().abs().max() > 0 for update in updates(built, 1).values())
    assert bool(counted(built, 2)["_scaled_mm_v2"]) == (name in SCALED and members == 1)


@pytest.mark.parametrize("rows", [1, 16, 17])
@pytest.mark.parametrize("name", [*sorted(SCALED), "mxfp8"])
def test_one_output_and_any_number_of_rows_suit_the_scaled_matmul(name, rows, monkeypatch):
    monkeypatch.setattr(fake_cuda.machine, "capability", (10, 0) if name == "mxfp8" else (9, 0))
    split = Split(torch.randn(34, 1), torch.randn(34))
    data = replace(
        images(), train=split, test=split, classes=(), target=RegressionTarget("y", 0, 1), mean=(0,), std=(1,)
    )
    model = partial(mlp.MLP, (1,), 1, hidden=[16, 5])
    built = trained(model, ADAMW, data=data, batch_size=rows, precision=precision_named(name, CUDA), device=CUDA)
    assert counted(built, 1)["_scaled_mm_v2"] == 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", ["fp8_rowwise", "fp8_blockwise", "mxfp8"])
def test_matmuls_with_many_scales_are_real_for_any_type_of_result(name, dtype, monkeypatch):
    monkeypatch.setattr(fake_cuda.machine, "capability", (10, 0) if name == "mxfp8" else (9, 0))
    model, x = lockstep.quantize(nn.Linear(160, 20, dtype=dtype), name), torch.randn(9, 160, dtype=dtype)
    expected = model(x)
    fake_cuda.matmuls.clear()
    assert distance(model.to(CUDA)(x.to(CUDA)).cpu(), expected) < torch.finfo(dtype).eps * 4
    assert [(bool(matmul.scales), matmul.dtype) for matmul in fake_cuda.matmuls] == [(True, dtype)]


def test_only_its_own_gpu_runs_an_accumulator_and_only_its_forward_matmul_is_fast():
    def build(accumulator, backend):
        chosen = replace(precision_named("fp8_rowwise", CUDA), accumulator=accumulator, include=("head",))
        return trained(MLP, ADAMW, precision=chosen, backend=backend, device=CUDA)

    for accumulator, fast in {"h100": False, "h100_fast": True}.items():
        built = build(accumulator, "torch")
        fake_cuda.matmuls.clear()
        counted(built, 1)
        assert [matmul.fast for matmul in fake_cuda.matmuls if matmul.scales] == [fast, False, False]
    assert not counted(build("h100_fast", "auto"), 1)["_scaled_mm_v2"]
    with pytest.raises(UserError, match=r"does not add as precision\.accumulator=ada says"):
        build("ada", "torch")


SKIPPING = {
    "adamw": ADAMW,
    "momentum": SGD,
    "lamb": partial(LAMB, exclude_bias_and_norm=True, max_weight_norm=2),
    "corrected lamb": partial(LAMB, bias_correction=True),
    "muon": partial(Muon, lr=0.02, bf16=False),
}


@pytest.mark.parametrize("optimizer", SKIPPING.values(), ids=SKIPPING)
def test_the_device_skips_the_steps_that_the_host_would(optimizer):
    overflowing = precision("fp16", loss_scaling=dynamic(2.0**21))
    build = partial(trained, MLP, optimizer, precision=overflowing, decay="cosine", warmup_steps=3, ema=0.9)
    host, first, resumed = build(), build(device=CUDA), build(device=CUDA)
    start = snapshot(host.engine.weights())
    advance(first, 7)
    resumed.engine.load(on_cpu(first.engine.state()))
    ours, expected = advance(resumed, 5, first=8), advance(host, 12)
    assert 0 < expected["train/skipped_steps"] < 7
    for name in ("train/skipped_steps", "train/loss_scale", "train/lr"):
        assert ours[name].item() == pytest.approx(expected[name].item())
    for name in (name for name in expected if name.startswith("lamb/")):
        assert ours[name].item() == pytest.approx(expected[name].item(), rel=1e-2)
    ends = ({name: w.cpu() - start[name] for name, w in each.engine.weights().items()} for each in (resumed, host))
    assert distance(*ends) < 1e-3
    counted(resumed, 13)


def test_samples_on_disk_arrive_without_a_wait(tmp_path):
    data = images()
    file = cache.spooled(tmp_path, [data.train.inputs.numpy()])
    stored = cache.OnDisk(file, torch.arange(data.train.size), SHAPE, data.train.inputs.dtype)
    on_disk = replace(data, train=Split(stored, data.train.labels))
    ours, resident = (trained(MLP, ADAMW, data=d, augmentation=AUGMENTATION, device=CUDA) for d in (on_disk, data))
    for step in range(1, 8):
        assert torch.equal(ours.loader.batch(step).inputs.cpu(), resident.loader.batch(step).inputs.cpu())
    counted(ours, 8)


def test_a_bf16_step_of_the_cifar_vit_is_few_operations():
    model = partial(vit.ViT, SHAPE, 4, depth=4, width=32, patch=2)
    built = trained(model, ADAMW, precision="bf16", augmentation=AUGMENTATION, clip_norm=1, device=CUDA)
    advance(built, 1)
    operations = counted(built, 2)
    assert operations["_fused_adamw_"] == 1
    assert operations.total() <= 500


def test_a_language_model_never_waits(tmp_path):
    (tmp_path / "text.txt").write_text("to be, or not to be\n" * 200)
    text = f"data=text data.path={tmp_path}/text.txt data.context=8 train.batch_size=2 model=gpt model.width=16"
    built = support.training(f"{text} model.depth=1 model.heads=2 precision=nvfp4 accelerator=cuda train.compile=false")
    advance(built, 1)
    counted(built, 2)


@pytest.mark.parametrize("name", RECIPES)
def test_a_users_own_loop_never_waits(name):
    model = lockstep.quantize(nn.Sequential(nn.Linear(7, 33), nn.ReLU(), nn.Linear(33, 1)).to(CUDA), name)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=True)
    inputs = torch.randn(3, 5, 7).to(CUDA)
    for _ in range(2):
        fake_cuda.operations.clear()
        fake_cuda.waits.clear()
        with torch.autocast("cuda", torch.bfloat16):
            model(inputs).float().sum().backward()
        optimizer.step()
    assert not fake_cuda.waits
    assert bool(fake_cuda.operations["_scaled_mm_v2"]) == (name in SCALED)
    assert all(weight.grad.is_cuda for weight in model.parameters())


E3M2 = Format(3, 2)
IN_BF16 = {**RECIPES, "exact rows": Recipe.of(Cast(E3M2, (1, None)))}
NOT_IN_BF16 = {
    "int4_weights": IN_BF16.pop("int4_weights"),  # whose inputs are fp32 here
    "exact blocks": Recipe.of(Cast(E3M2, (1, 16))),
    "ten bits": Recipe.of(Cast(Format(5, 10))),
    "two levels of five bits": Recipe.of(Cast(Format(2, 4), (1, 16), "two_level")),
}


@pytest.mark.parametrize("name", IN_BF16 | NOT_IN_BF16)
def test_emulation_multiplies_in_bf16_where_that_gives_the_result_of_the_cpu(name, monkeypatch):
    """One more rounding to bf16, of an operand or of the result, would be an error of 1e-3."""
    monkeypatch.setattr(fake_cuda.machine, "capability", (8, 0))
    arithmetic = Arithmetic((IN_BF16 | NOT_IN_BF16)[name], "emulated")
    x, w, g = (torch.randn(2, *shape) * torch.rand(2, shape[0], 1) for shape in ((9, 40), (24, 40), (9, 24)))
    x[1] = 0

    def matmuls(x, w, g):
        scaling = Scaling(torch.full((3,), 3.0, device=x.device), rounding_seed(0, x.device))
        backward = arithmetic.input_gradient(g, w, scaling, x.dtype), arithmetic.weight_gradient(g, x, scaling)
        return torch.cat([arithmetic.forward(x, w, scaling).flatten(), *(each.values.flatten() for each in backward)])

    expected = torch.stack([matmuls(*operands) for operands in zip(x, w, g, strict=True)])
    x, w, g = (each.to(CUDA) for each in (x, w, g))
    assert distance(matmuls(x[0], w[0], g[0]).cpu(), expected[0]) < 1e-6
    fake_cuda.matmuls.clear()
    assert distance(torch.vmap(matmuls)(x, w, g).cpu(), expected) < 1e-6
    assert sum(matmul.left.dtype == torch.bfloat16 for matmul in fake_cuda.matmuls) == (3 if name in IN_BF16 else 0)
