"""Parity of the real engines, and faults planted in them."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch

from lockstep.core.world import ALONE
from lockstep.engines import single
from lockstep.engines.learner import Learner
from lockstep.experiments.config.composition import choices
from tests.ranks import on_each
from tests.support import LENET, MLP, VIT, cli, custom, parity

slow = pytest.mark.slow
TOKENS = "data.inputs=[{kind:token,shape:[7],limit:30},{kind:length,limit:7},{kind:mask,shape:[7]}]"
DESCRIBED = "data=described model=custom model._target_=tests.custom_models"


def assert_passes(overrides):
    report = parity(ALONE, overrides)
    assert report.passed, report
    return report


@pytest.mark.parametrize("precision", choices("precision"))
@pytest.mark.parametrize(
    "model",
    [
        "model=mlp ensemble.size=2",
        "experiment=ipu_replication",
        pytest.param("model=lenet data=digits", marks=slow),
        pytest.param("model=vit data=digits", marks=slow),
    ],
)
def test_every_model_in_every_precision(model, precision):
    if "ipu" in model and precision not in ("fp32", "bf16", "fp16", "fp16_o2"):
        with pytest.raises(Exception, match="converts no layer"):
            parity(ALONE, f"{model} precision={precision}")
    else:
        assert_passes(f"{model} precision={precision}")


@pytest.mark.parametrize(
    "overrides",
    [
        f"{VIT} model.dropout=0.2 model.drop_path=0.2 model.backbone=[4] model.checkpointing=true train.accumulate=2",
        f"{LENET} optimizer.exclude_bias_and_norm=true train.ema=0.5 data.mixup=0.3 schedule=cosine data.size=21",
        f"{MLP} precision=fp16 precision.initial_scale=16777216 ensemble.size=2",
        f"{custom('Awkward')} optimizer=adam",
        f"{MLP} optimizer=lamb precision=fp16_o2",  # a ReLU flips
        f"{MLP} optimizer=custom optimizer._target_=timm.optim.Lamb ensemble.size=2",
        f"{MLP} loss._target_=tests.custom_models.focal +loss.gamma=2",
        f"{DESCRIBED}.Demo data.inputs=[{{kind:feature,shape:[3]}}] train.batch_size=2 parity.tolerance=1e-5",
        f"{DESCRIBED}.Attending {TOKENS} model.output=scores parity.tolerance=1e-5 optimizer.lr=1e-3",
        pytest.param(
            f"{DESCRIBED}.Attending {TOKENS} model.output=scores precision=fp16_o2 optimizer.lr=1e-3", marks=slow
        ),
        pytest.param(f"experiment=cifar_fp8_vit {VIT}", marks=slow),
        pytest.param(f"{MLP} train.compile=true", marks=slow),
        pytest.param("ensemble.size=2 train.compile=true", marks=slow),
    ],
)
def test_other_ways_of_training(overrides):
    assert {finding.kind for finding in assert_passes(overrides).findings} == {"output", "loss", "gradient", "update"}


def scaled_gradient(name, factor):
    real = Learner.gradients

    def gradients(*arguments):
        found = real(*arguments)
        return found._replace(weights=found.weights | {name: found.weights[name] * factor})

    return mock.patch.object(Learner, "gradients", gradients)


def altered_layer(name, hook):
    real = Learner.of

    def of(model, *arguments):
        model.get_submodule(name).register_forward_hook(hook)
        return real(model, *arguments)

    return mock.patch.object(Learner, "of", of)


def not_applied(skipped):
    real = single.SingleEngine.step

    def step(engine, *arguments, **options):
        before = engine.state()[f"weights/{skipped}"].clone()
        seen = real(engine, *arguments, **options)
        engine.state()[f"weights/{skipped}"].copy_(before)
        return seen

    return mock.patch.object(single.SingleEngine, "step", step)


def summed_loss():
    real = single.Live.__call__
    return mock.patch.object(single.Live, "__call__", lambda *a: real(*a[:-1], a[-1] * len(a[3])))


PROJ = "blocks.0.attn.proj"
FAULTS = {
    "one percent": ("", scaled_gradient(f"{PROJ}.weight", 1.01), "gradient", f"{PROJ}.weight"),
    "twice in fp8": ("precision=fp8", scaled_gradient(f"{PROJ}.weight", 2), "gradient", f"{PROJ}.weight"),
    "a bias twice in fp8": ("precision=fp8", scaled_gradient(f"{PROJ}.bias", 2), "gradient", f"{PROJ}.bias"),
    "sum for mean": ("", summed_loss(), "gradient", "head.weight"),
    "not applied": ("precision=fp8", not_applied("norm.weight"), "update", "norm.weight"),
    "transposed": ("", altered_layer(PROJ, lambda layer, x, _: x[0] @ layer.weight + layer.bias), "output", PROJ),
    "last sample": ("", altered_layer(PROJ, lambda _, __, y: torch.cat([y[:-1], y[-1:] * 1.01])), "output", PROJ),
    "nan forward": ("", altered_layer(PROJ, lambda _, __, y: y * torch.nan), "output", PROJ),
    "nan backward": ("precision=fp16", scaled_gradient("pos_embed", torch.nan), "gradient", "pos_embed"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(fault):
    overrides, planted, kind, name = FAULTS[fault]
    with planted:
        report = parity(ALONE, f"{VIT} {overrides} parity.steps=2")
    assert (report.passed, report.first.kind, report.first.name) == (False, kind, name), report


def without_the_all_reduce(world, overrides):
    real = single.exchange
    with mock.patch.object(single, "exchange", lambda *args: real(*args)._replace(weights=args[2].weights)):
        return parity(world, overrides)


def test_a_skipped_all_reduce_is_found():
    for report in on_each(2, without_the_all_reduce, MLP):
        assert (report.first.kind, report.first.name, report.first.step) == ("gradient", "head.weight", 1)


@slow
@pytest.mark.parametrize("engine", ["ddp", "deepspeed"])
@pytest.mark.parametrize("model", [LENET, f"{VIT} model.backbone=[4]", "model=gemm"], ids=["lenet", "vit", "gemm"])
def test_every_model_on_two_ranks(engine, model):
    report, _ = on_each(2, parity, f"{model} engine={engine} parity.steps=2")
    assert report.passed, report


@pytest.mark.parametrize(
    ("overrides", "status"),
    [("precision=bf16 parity.gradient_tolerance=1e-6", 1), pytest.param("launcher=deepspeed", 0, marks=slow)],
)
def test_the_command_prints_the_worst_first_and_writes_json(overrides, status):
    result = cli(f"{MLP} {overrides} output_dir=check", "parity")
    check = json.loads(Path("check/parity.json").read_text())
    assert (result.returncode, check["passed"]) == (status, not status), result.stderr
    worst = max(check["rows"], key=lambda row: row["relative"] / row["tolerance"])
    assert result.stdout.partition("tolerance\n")[2].split()[:2] == [worst["kind"], worst["name"]]
    assert not status or "the gradient of head.weight" in result.stderr
    assert Path("check/report.html").exists()
