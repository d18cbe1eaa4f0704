"""Parity and `compare` run the real training mode, with the same noise on both sides, and check buffers too."""

import copy
import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lockstep import UserError, compare, precision, quantize
from lockstep.core.world import ALONE
from lockstep.modules.noise import StepSeeds
from lockstep.parity.trainings import check_training
from lockstep.training.assembly import assemble
from lockstep.training.setup import Job, Setup
from tests.conformance.test_conformance import ZOO, data_of
from tests.library import PRECISIONS, trained
from tests.ranks import on_each
from tests.support import MLP, TINY_DATA, VIT, parity, same_bits

slow = pytest.mark.slow
OWN = f"{TINY_DATA} parity.steps=2 model=custom model._target_={__name__}"
DROPPING = f"{VIT} model.dropout=0.2 model.attention_dropout=0.2 model.drop_path=0.2 parity.steps=2"


class Penalised(nn.Module):
    """Its penalty exists only in training, and overflows in fp16."""

    def __init__(self):
        super().__init__()
        self.drop, self.head, self.penalty = nn.Dropout(0.1), nn.Linear(128, 4), nn.Linear(128, 4)

    def forward(self, images):
        x = self.drop(images.flatten(1))
        return self.head(x) + 1e-7 * self.penalty(1e6 * x).float() if self.training else self.head(x)


class Variational(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.head = nn.Linear(128, 32), nn.Linear(16, 4)

    def forward(self, images):
        mean, spread = self.encode(images.flatten(1)).chunk(2, -1)
        return self.head(mean + F.softplus(spread) * torch.randn_like(mean))


@pytest.mark.parametrize("layout", ["", "layout.replicas=2"])
def test_a_term_that_exists_only_in_training_is_checked(layout):
    assert parity(ALONE, f"{OWN}.Penalised {layout}").passed
    assert parity(ALONE, f"{OWN}.Penalised {layout} precision=fp16").first.name == "penalty"


@pytest.mark.parametrize(
    "overrides",
    [
        f"{OWN}.Variational",
        f"{OWN}.Variational precision=bf16 train.accumulate=2",
        f"{OWN}.Variational precision=nvfp4 ensemble.size=2",
        f"{DROPPING} precision=fp16_o2",
        f"{DROPPING} precision=mxfp8 model.checkpointing=true",
        f"{DROPPING} ensemble.size=2 train.accumulate=2",
    ],
)
def test_both_sides_get_the_same_noise(overrides):
    report = parity(ALONE, overrides)
    assert (report.passed, report.notes) == (True, ()), report


def test_each_rank_gets_its_own_noise_and_the_ranks_average_their_buffers():
    for report in on_each(2, parity, f"{DROPPING} model.backbone=[4] train.batch_size=7 train.sync_batchnorm=false"):
        assert report.passed, report
        assert "patch_embed.backbone.0.1.running_var" in {finding.name for finding in report.findings}


def test_an_engine_that_draws_other_dropout_fails():
    built = trained(Penalised, capture=True)
    built.engine._seeds = StepSeeds(1, torch.device("cpu"))
    assert check_training(built, steps=1).first.name == "drop"


def test_where_noise_cannot_be_shared_it_is_turned_off_or_the_check_stops():
    assert "on both sides: drop." in parity(ALONE, f"{OWN}.Penalised layout.replicas=2").notes[0]
    with pytest.raises(UserError, match=r"cannot share the noise.*without a layout"):
        parity(ALONE, f"{OWN}.Variational layout.replicas=2")


def normalised(**options):
    return nn.Sequential(nn.Flatten(), nn.Linear(128, 8), nn.BatchNorm1d(8, **options), nn.Linear(8, 4))


@pytest.mark.parametrize("name", ["fp32", "nvfp4"])
def test_an_engine_whose_running_statistics_move_otherwise_fails(name):
    def decay(layer, _inputs):
        layer.running_var.mul_(0.8)

    built = trained(normalised, precision=name, capture=True)
    built.execution.network.model[2].register_forward_pre_hook(decay)
    first = check_training(built, steps=1).first
    assert (first.kind, first.name) == ("buffer", "2.running_var")


def test_the_command_checks_a_rule_that_starts_late_and_fails_if_nothing_is_quantised(command):
    def check(rule):
        status, said = command(f"parity {MLP} accelerator=cpu precision=mxfp8 parity.steps=1 {rule} output_dir=check")
        return status, said, json.loads(Path("check/parity.json").read_text())

    status, _, result = check("precision.rules=[{precision:mxfp4,from_step:900}]")
    assert (status, result["steps"], max(layer["output_db"] for layer in result["layers"]) < 25) == (0, 2, True)
    status, said, _ = check("precision.rules=[{precision:fp32}]")
    assert (status, "nothing is quantised" in said) == (1, True)


def zoo_report(name, seed, **options):
    case = ZOO[name]
    data, jobs = data_of(case.sample, 0), [Job(case.optimizer, seed=seed)]
    setup = Setup(model=case.model, data=data, jobs=jobs, output=case.output, batch_size=11, epochs=2, **options)
    return check_training(assemble(replace(setup, capture=True)), steps=case.steps)


def test_a_rounding_that_picks_another_expert_is_no_fault():
    report = zoo_report("mixture_of_experts", seed=3, precision=PRECISIONS["mxfp8"])
    assert report.passed, report


@slow
@pytest.mark.parametrize("name", [name for name, case in ZOO.items() if not case.slow])
def test_the_conformance_models_pass(name):
    report = zoo_report(name, seed=1)
    assert report.passed, report


IMAGES = [torch.randn(16, 2, 8, 8, generator=torch.Generator().manual_seed(seed)) for seed in range(2)]


class Detector(nn.Linear):
    """Returns its losses in training, and otherwise what it has found."""

    def __init__(self, gain=1.0):
        super().__init__(8, 4)
        self.gain = gain

    def forward(self, images):
        boxes = super().forward(images)
        return {"loss": self.gain * boxes.square().mean()} if self.training else [{"boxes": each} for each in boxes]


def test_compare_runs_the_training_mode():
    reference = Detector().eval()
    candidate = copy.deepcopy(reference)
    assert compare(reference, candidate, IMAGES).passed
    candidate.gain = 100.0
    assert compare(reference, candidate, IMAGES).first.name == "the model['loss']"
    assert not candidate.training


@pytest.mark.parametrize("model", [Variational, Penalised])
@pytest.mark.parametrize(("dtype", "name"), [(torch.float64, "fp32"), (torch.bfloat16, "bf16_o2")])
def test_compare_gives_both_the_same_noise_in_any_type_and_leaves_the_generators(model, dtype, name):
    reference = model().to(dtype).float()
    before = torch.get_rng_state(), random.getstate()
    report = compare(reference, copy.deepcopy(reference).to(dtype), IMAGES, steps=2, precision=name, loss=torch.tanh)
    assert (report.passed, report.notes) == (True, ()), report
    assert (torch.equal(torch.get_rng_state(), before[0]), random.getstate()) == (True, before[1])


@slow
def test_compare_gives_a_module_that_has_been_compiled_the_same_noise():
    reference = nn.Sequential(nn.Linear(8, 8), nn.Dropout())
    candidate = torch.compile(copy.deepcopy(reference))
    candidate(IMAGES[0])
    report = compare(reference, candidate, IMAGES, steps=1)
    assert report.passed, report


@pytest.mark.parametrize("other", [nn.Dropout(0.3), nn.Identity()])
def test_compare_finds_another_dropout_unless_noise_is_off(other):
    reference = Penalised()
    candidate = copy.deepcopy(reference)
    candidate.drop = other
    assert compare(reference, candidate, IMAGES).first.name == "drop"
    report = compare(reference, candidate, IMAGES, noise=False)
    assert (report.passed, report.notes[0].endswith("on both sides: drop.")) == (True, True)


@pytest.mark.parametrize("options", [{"momentum": 0.9}, {"momentum": 0.101}, {"track_running_stats": False}])
def test_compare_checks_buffers(options):
    reference, candidate = normalised(), normalised(**options)
    candidate.load_state_dict(reference.state_dict(), strict=False)
    first = compare(reference, candidate, IMAGES, loss=torch.square).first
    assert (first.kind, first.name) == ("buffer", "2.running_mean")


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_compare_says_that_nothing_is_quantised(name):
    reference = Variational()
    report = compare(reference, copy.deepcopy(reference), IMAGES, precision=name)
    assert (report.passed, "nothing is quantised" in str(report)) == (False, True)
    assert compare(reference, quantize(copy.deepcopy(reference), name, include=["head"]), IMAGES, precision=name)


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_compare_leaves_a_quantised_candidate_as_it_was(name):
    def step(model):
        model.zero_grad()
        model(IMAGES[0]).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return model.state_dict() | precision.state_dict(model)

    reference = normalised()
    candidate = quantize(copy.deepcopy(reference), name, rules=[{"precision": "fp32", "from_step": 4}])
    step(candidate)
    untouched = copy.deepcopy(candidate)
    compare(reference, candidate, IMAGES, precision=name)
    assert same_bits(step(candidate), step(untouched))
