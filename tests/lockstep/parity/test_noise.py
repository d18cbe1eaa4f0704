"""Parity in few bits tells the noise of rounding from a fault that is smaller than that noise."""

import copy
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from lockstep import compare, quantize
from lockstep.parity.trainings import check_training
from lockstep.precision import casts
from lockstep.precision.arithmetic import Arithmetic
from lockstep.precision.recipes import Recipe, Rule
from lockstep.replicas.layout import Layout
from tests.library import ADAMW, CLASSES, KINDS, LENET, MLP, PLAIN_SGD, SPIRAL_MLP, VIT, precision, spirals, trained
from tests.lockstep.parity.test_engines import scaled_gradient
from tests.ranks import on_each
from tests.support import LENET as LENET_CONFIG
from tests.support import MLP as MLP_CONFIG
from tests.support import parity

slow = pytest.mark.slow
FIRST = "hidden.0.linear"  # of the MLP, whose gradients have the noise of the head too
RULES = [
    {"layers": "*[d2]", "precision": "fp8"},  # a head, or an fc2
    {"passes": ["forward"], "precision": "bf16", "from_step": 3},
    {"layers": "*", "passes": ["weight_gradient"], "precision": "mxfp8", "from_step": 6},
]
EVERY = KINDS | {
    "rules": precision("nvfp4", rules=tuple(map(Rule.parse, RULES))),
    "in bf16": precision("mxfp4", around="bf16"),
}
QUANTIZED = [name for name, chosen in EVERY.items() if chosen.recipe]


class Encoder(nn.Module):
    """torch's own attention, in which no module stands between the projections."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.head = nn.Linear(16, CLASSES)

    def forward(self, images):
        return self.head(self.layer(images.reshape(-1, 8, 16)).mean(1))


def check(name, plant=lambda _: None, steps=2, **options):
    built = trained(precision=EVERY[name] if isinstance(name, str) else name, capture=True, **options)
    plant(built)
    return check_training(built, steps=steps)


def where(report):
    assert not report.passed
    return report.first.check, report.first.kind, report.first.name, report.first.step


@pytest.mark.parametrize(
    ("tensor", "factor", "members"), [("weight", 1.1, 1), pytest.param("bias", 0.9, 2, marks=slow)]
)
@pytest.mark.parametrize("name", EVERY)
def test_one_gradient_that_is_a_tenth_off_fails(name, tensor, factor, members, monkeypatch):
    plant = partial(scaled_gradient, f"{FIRST}.{tensor}", factor, monkeypatch=monkeypatch)
    report = check(name, plant, members=members)
    assert {(each.kind, each.name) for each in report.findings if not each.passed} == {
        ("gradient", f"{FIRST}.{tensor}")
    }
    assert report.first.step == 1 or not EVERY[name].recipe  # before delayed scales are warm, too


@pytest.mark.parametrize("name", QUANTIZED)
@pytest.mark.parametrize(
    ("matmul", "tensor"), [("weight_gradient", f"{FIRST}.weight"), ("input_gradient", f"the input of {FIRST}")]
)
def test_a_matmul_that_is_a_tenth_off_fails_though_the_plain_recipe_shares_it(name, matmul, tensor, monkeypatch):
    real = getattr(Arithmetic, matmul)

    def faulty(*arguments):
        product = real(*arguments)
        return product._replace(values=1.1 * product.values)

    monkeypatch.setattr(Arithmetic, matmul, faulty)
    report = check(name, steps=1)
    assert where(report) == ("matmul", "gradient", tensor, 1)
    found = report.first  # which has no scale if the matmul is so fine that its error is too large already
    assert (found.scale or 1 + found.relative) == pytest.approx(1.1, abs=0.02)


@pytest.mark.parametrize("name", ["fp8", "nvfp4", "in bf16"])
def test_a_rounding_that_does_nothing_fails(name, monkeypatch):
    monkeypatch.setattr(casts, "round_to", lambda _format, values, *_: values)
    report = check(replace(EVERY[name], kernel="reference"), steps=1)
    assert where(report) == ("rounding", "output", FIRST, 1)
    assert "its quantisation is off" in str(report)


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_an_engine_that_goes_round_a_converted_layer_fails(name):
    def bypass(built):
        head = built.execution.network.model.head
        head.forward = lambda x: x @ (1 * head.weight).T + head.bias

    assert where(check(name, bypass)) == ("recipe", "output", "head", 1)


def test_an_engine_that_draws_other_noise_fails():
    def reseed(built):
        built.engine.load(built.engine.state() | {"rounding_seed": built.engine.state()["rounding_seed"] + 1})

    assert where(check("mxfp4", reseed))[:2] == ("recipe", "gradient")


def test_a_rule_that_leaves_a_pass_in_fp32_is_no_quantisation_that_is_off():
    report = check(precision("fp8_current", rules=(Rule(Recipe(), layers="head"),)))
    assert report.passed, report
    assert [layer.output < 1e-6 for layer in report.layers] == [False, True]


def test_without_the_plain_recipe_the_scale_shows_what_the_noise_would_hide(monkeypatch):
    check_a_layout = partial(check, "fp8", steps=4, layout=Layout(replicas=2))
    assert check_a_layout().passed
    report = check_a_layout(partial(scaled_gradient, "*", 0.6, monkeypatch=monkeypatch))
    assert where(report)[:2] == ("scale", "gradient")
    assert report.first.scale == pytest.approx(0.6, abs=0.05)
    assert any("not with the same recipe" in note for note in report.notes)


@pytest.mark.parametrize(("name", "factor"), [("fp8_current", 0.6), ("mxfp4", 0.3)])
def test_compare_judges_the_scale_too(name, factor):
    reference, batches = MLP(), [torch.randn(32, 2, 8, 8) for _ in range(5)]
    candidate = quantize(copy.deepcopy(reference), name)
    compared = partial(compare, reference, candidate, batches, loss=torch.square, precision=name)
    assert compared().passed
    candidate.head.weight.register_hook(lambda grad: grad * factor)
    assert where(compared()) == ("scale", "gradient", "head.weight", 5)


@pytest.mark.parametrize(
    "options",
    [{"members": 2}, {"accumulate": 2, "functional": True}, pytest.param({"compile": True, "model": MLP}, marks=slow)],
    ids=["stack", "functional", "compiled"],
)
def test_other_engines_round_as_the_plain_recipe_does(options):
    report = check("nvfp4", **{"model": Encoder} | options)
    assert report.passed, report
    assert max(finding.relative for finding in report.findings if finding.check == "recipe") < 1e-3


@slow
@pytest.mark.parametrize(("engine", "name"), [("ddp", "nvfp4"), ("fsdp", "fp8"), ("deepspeed", "fp8")])
def test_two_ranks_round_as_the_plain_recipe_does(engine, name):
    report, _ = on_each(2, parity, f"{MLP_CONFIG} engine={engine} precision={name} parity.steps=2")
    assert report.passed, report
    assert max(finding.relative for finding in report.findings if finding.check == "recipe") < 1e-3


MODELS = {
    "spirals": lambda: {
        "model": SPIRAL_MLP,
        "optimizer": partial(PLAIN_SGD, lr=0.2),
        "data": spirals(),
        "batch_size": 100,
    },
    "lenet": lambda: {"model": LENET},
    "vit": lambda: {"model": VIT, "optimizer": ADAMW},
    "encoder": lambda: {"model": Encoder},
}


@slow
@pytest.mark.parametrize("name", ["bf16", "fp8", "fp8_blockwise", "mxfp4", "nvfp4", "rules"])
def test_sound_models_pass_over_eight_seeds(name):
    """The seeds go round the models."""
    for seed, options in enumerate([*MODELS.values()] * 2):
        report = check(name, steps=5, seed=seed, **options())
        assert report.passed, (seed, report)


def test_the_command_lists_the_converted_layers_first_and_states_the_coverage(command):
    linear = "precision=mxfp8 precision.convolutions=false"
    status, output = command(f"parity {LENET_CONFIG} accelerator=cpu {linear} parity.steps=1 output_dir=check")
    result = json.loads(Path("check/parity.json").read_text())
    assert status == 0, output
    assert result["precision"]["coverage"] < 0.5
    assert f"Coverage: {result['precision']['warning']}" in output
    noisiest = min(result["layers"], key=lambda layer: layer["output_db"])
    assert 20 < noisiest["output_db"] < 35
    assert output.partition("gradient scale\n")[2].split()[0] == noisiest["name"]
    assert output.index("gradient scale") < output.index("tolerance")
    page = Path("check/report.html").read_text()
    chart = page[page.index("<svg") : page.index("</svg>")]
    assert all(f">{text}<" in chart for text in ("15", "40", *(layer["name"] for layer in result["layers"])))
    assert ">200<" not in chart
    assert f"missed {result['precision']['missed']:.1%}" in page
