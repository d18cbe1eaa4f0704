"""Parity of the real engines, and faults planted in them."""

import json
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from lockstep.core.world import ALONE
from lockstep.data.offline import Input, described
from lockstep.engines import data_parallel, plain
from lockstep.engines.plain import PlainEngine
from lockstep.engines.stack import engine as stacked
from lockstep.models.gemm import Gemm
from lockstep.optim.scheduled import ScheduledOptimizer
from lockstep.parity.trainings import check_training
from lockstep.replicas.layout import Group, Layout
from tests import library
from tests.library import BLOCKS, KINDS, PLAIN_SGD, SPIRAL_MLP, precision, spirals, trained
from tests.ranks import on_each
from tests.support import LENET, MLP, VIT, cli, custom, parity, snapshot

slow = pytest.mark.slow
ONE_OF_EACH_KIND = ("fp32", "bf16", "fp16_o2", "fp8", "nvfp4")
TOKENS = "data.inputs=[{kind:token,shape:[7],limit:30},{kind:length,limit:7},{kind:mask,shape:[7]}]"
DESCRIBED = "data=described model=custom model._target_=tests.custom_models"


def assert_passes(overrides):
    report = parity(ALONE, overrides)
    assert report.passed, report
    return report


def assert_has_parity(name, **options):
    report = check_training(trained(precision=name, capture=True, **options))
    assert report.passed, report


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("members", [1, 2])
def test_an_mlp_in_every_precision(members, name):
    sgd = partial(PLAIN_SGD, lr=0.2)
    assert_has_parity(name, model=SPIRAL_MLP, optimizer=sgd, members=members, data=spirals(), batch_size=100)


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_a_sharded_matmul(name):
    assert_has_parity(
        name,
        model=partial(Gemm, [40], 56, shards=4),
        optimizer=partial(PLAIN_SGD, lr=0.01),
        data=described([Input("feature", [40])], 0, 24, 24),
        batch_size=24,
        layout=Layout(replicas=8, inputs=Group("consecutive", 4), weights={"W": Group("orthogonal", 2)}),
    )


def test_the_replication_experiment():
    assert_passes("experiment=ipu_replication")


@slow
@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
@pytest.mark.parametrize("model", ["lenet", "vit"])
def test_the_other_models(model, name):
    assert_passes(f"model={model} data=digits precision={name}")


@pytest.mark.parametrize(
    "overrides",
    [
        f"{VIT} model.dropout=0.2 model.drop_path=0.2 model.backbone=[4] model.checkpointing=true train.accumulate=2",
        f"{LENET} optimizer.exclude_bias_and_norm=true train.ema=0.5 data.mixup=0.3 schedule=cosine data.size=21",
        f"{MLP} precision=fp16 precision.initial_scale=16777216 ensemble.size=2",
        f"{custom('Awkward')} optimizer=adam",
        f"{MLP} optimizer=lamb precision=fp16_o2",  # a ReLU flips
        f"{custom('Branching')} ensemble.size=2",  # in turn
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
    assert {finding.kind for finding in assert_passes(overrides).findings} >= {"output", "loss", "gradient", "update"}


def scaled_gradient(pattern, factor, built, monkeypatch):
    real = plain.update

    def faulty(model, state, numbers, gradients, *rest, **named):
        for name, grad in gradients.weights.items():
            grad.mul_(factor if fnmatchcase(name, pattern) else 1)
        return real(model, state, numbers, gradients, *rest, **named)

    for engine in (plain, stacked):
        monkeypatch.setattr(engine, "update", faulty)
    monkeypatch.setattr(built.engine, "_apply", faulty, raising=False)


def altered_layer(hook, built, monkeypatch):
    built.execution.network.model.get_submodule(PROJ).register_forward_hook(hook, prepend=True)


def not_applied(name, built, monkeypatch):
    engine, real = built.engine, built.engine.step

    def step(*arguments, **options):
        before = engine.state()[f"weights/{name}"].clone()
        metrics = real(*arguments, **options)
        engine.load(snapshot(engine.state()) | {f"weights/{name}": before})
        return metrics

    monkeypatch.setattr(engine, "step", step)


def one_rate(built, monkeypatch):
    """Every group steps at the rate of the first."""
    engine = built.engine
    if isinstance(engine, PlainEngine):
        first, second = engine._optimizer.optimizer.param_groups
    else:
        numbers = engine._blocks[0].hyperparameters if hasattr(engine, "_blocks") else engine._hyperparameters
        first, second = numbers["0"], numbers["1"]
    second["lr"] = first["lr"]


def two_rates(model):
    others = [weight for name, weight in model.named_parameters() if name != "head.weight"]
    return torch.optim.AdamW([{"params": others}, {"params": [model.head.weight], "lr": 0.0025}], 0.002)


PROJ = "blocks.0.attn.proj"
FAULTS = {
    "one percent": ("fp32", partial(scaled_gradient, f"{PROJ}.weight", 1.01), "gradient", f"{PROJ}.weight"),
    "twice in fp8": ("fp8", partial(scaled_gradient, f"{PROJ}.weight", 2), "gradient", f"{PROJ}.weight"),
    "a bias twice in fp8": ("fp8", partial(scaled_gradient, f"{PROJ}.bias", 2), "gradient", f"{PROJ}.bias"),
    "sum for mean": ("fp32", partial(scaled_gradient, "*", 8), "gradient", "head.weight"),
    "not applied": ("fp8", partial(not_applied, "norm.weight"), "update", "norm.weight"),
    "one rate": ("fp32", one_rate, "update", "head.weight"),
    "transposed": ("fp32", partial(altered_layer, lambda own, x, _: x[0] @ own.weight + own.bias), "output", PROJ),
    "last sample": (
        "fp32",
        partial(altered_layer, lambda _, __, y: torch.cat([y[:-1], y[-1:] * 1.01])),
        "output",
        PROJ,
    ),
    "nan forward": ("fp32", partial(altered_layer, lambda _, __, y: y * torch.nan), "output", PROJ),
    "nan backward": ("fp16", partial(scaled_gradient, "pos_embed", torch.nan), "gradient", "pos_embed"),
}
ENGINES = {"plain": {}, "functional": {"functional": True}, "stack": {"members": 2}}
engines = pytest.mark.parametrize("engine", ["plain", "functional", pytest.param("stack", marks=slow)])


def vit_check(name, engine, plant=lambda _: None):
    chosen = precision(name, include=BLOCKS)
    built = trained(library.VIT, two_rates, precision=chosen, capture=True, **ENGINES[engine])
    plant(built)
    return check_training(built, steps=2)


@engines
@pytest.mark.parametrize("name", ["fp32", "fp16", "fp8"])
def test_the_training_in_which_faults_are_planted_passes_without_one(name, engine):
    report = vit_check(name, engine)
    assert report.passed, report


@engines
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(fault, engine, monkeypatch):
    chosen, plant, kind, name = FAULTS[fault]
    report = vit_check(chosen, engine, partial(plant, monkeypatch=monkeypatch))
    assert not report.passed
    assert (report.first.kind, report.first.name) == (kind, name), report


def test_the_reference_does_not_share_a_fault_in_how_an_optimizer_gets_its_rates(monkeypatch):
    real = ScheduledOptimizer.step

    def step(lasting, *arguments, **options):
        for group in lasting.optimizer.param_groups:
            group["lr"] = lasting.optimizer.param_groups[0]["lr"]
        real(lasting, *arguments, **options)

    monkeypatch.setattr(ScheduledOptimizer, "step", step)
    report = vit_check("fp32", "plain")
    assert not report.passed
    assert (report.first.kind, report.first.name) == ("update", "head.weight"), report


def keep_the_bucket(_state, bucket):
    unsummed = torch.futures.Future()
    unsummed.set_result(bucket.buffer())
    return unsummed


def without_the_all_reduce(world, members):
    real = stacked.all_reduce
    with (
        mock.patch.object(data_parallel, "_sum_bucket", keep_the_bucket),
        mock.patch.object(stacked, "all_reduce", lambda own, *rest: real(own, *rest)._replace(weights=own.weights)),
    ):
        return check_training(trained(members=members, world=world, capture=True))


@pytest.mark.parametrize("members", [1, 2], ids=["ddp", "stack"])
def test_a_skipped_all_reduce_is_found(members):
    for report in on_each(2, without_the_all_reduce, members):
        assert (report.first.kind, report.first.name, report.first.step) == ("gradient", "head.weight", 1)


@slow
@pytest.mark.parametrize("engine", ["ddp", "deepspeed"])
@pytest.mark.parametrize("model", [LENET, f"{VIT} model.backbone=[4]", "model=gemm"], ids=["lenet", "vit", "gemm"])
def test_every_model_on_two_ranks(engine, model):
    report, _ = on_each(2, parity, f"{model} engine={engine} parity.steps=2")
    assert report.passed, report


@slow
@pytest.mark.parametrize(
    ("overrides", "status"), [("precision=bf16 parity.gradient_tolerance=1e-6", 1), ("launcher=deepspeed", 0)]
)
def test_the_command_prints_the_worst_first_and_writes_json(overrides, status):
    result = cli(f"{MLP} {overrides} output_dir=check", "parity")
    check = json.loads(Path("check/parity.json").read_text())
    assert (result.returncode, check["passed"]) == (status, not status), result.stderr
    worst = max(check["rows"], key=lambda row: row["relative"] / row["tolerance"])
    assert result.stdout.partition("tolerance\n")[2].split()[:2] == [worst["kind"], worst["name"]]
    assert not status or "the gradient of head.weight" in result.stderr
    assert Path("check/report.html").exists()
