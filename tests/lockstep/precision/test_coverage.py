"""Coverage counts what really ran, in the whole model, and tells what was spared from what was missed."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from lockstep import Ensemble, precision, quantize
from tests.support import LENET, MLP, TINY_DATA, VIT, run, same_bits, weights

pytestmark = pytest.mark.usefixtures("without_pages")

STEP = "precision=mxfp8 train.max_steps=1"
ROUTED = f"{TINY_DATA} model=custom model._target_=tests.lockstep.precision.test_coverage.Routed {STEP}"


class Routed(nn.Module):
    """Of a step's FLOPs, experts that cannot be converted have 8 parts, the embedding 4 and the layer after it 3."""

    def __init__(self):
        super().__init__()
        self.embed, self.widen = nn.Linear(128, 3), nn.Linear(3, 64)
        self.experts = nn.Parameter(torch.randn(4, 64, 8) / 8)

    def forward(self, images):
        x = self.widen(self.embed(images.flatten(1)))
        return torch.bmm(x[:, None], self.experts.tanh()[x[:, :4].argmax(1)])[:, 0, :4]


def found(overrides, folder="run"):
    return run(overrides, folder)["precision"]


@pytest.mark.parametrize("model", [LENET, f"{VIT} model.backbone=[16] model.patch=2"], ids=["lenet", "backbone"])
def test_convolutions_that_hold_the_flops_are_converted(model):
    facts = found(f"{model} {STEP}")
    assert (facts["coverage"] > 0.85, facts["missed"], facts["missed_layers"], facts["warning"]) == (True, 0, [], None)


def test_a_patch_embedding_is_converted_only_if_it_is_asked_for():
    assert "patch_embed.proj" not in found(f"{VIT} model.patch=2 {STEP} precision.include=[*]")["layers"]
    asked = found(f"{VIT} model.patch=2 {STEP} precision.include=[blocks.*,patch_embed.proj]", "asked")
    assert "patch_embed.proj" in asked["layers"]


@pytest.mark.parametrize(
    ("overrides", "coverage", "missed", "layers"),
    [
        (ROUTED, 7 / 15, 8 / 15, ["experts"]),
        (f"{ROUTED} precision.exclude=[experts]", 7 / 15, 0, []),
        (f"{ROUTED} precision.include=[widen]", 3 / 15, 0, []),
        (f"{ROUTED} precision.rules=[{{layers:embed,precision:fp32}}]", 3 / 15, 8 / 15, ["experts"]),
        (f"{MLP} {STEP} precision.rules=[{{precision:bf16}}]", 0, 0, []),
        (f"{MLP} {STEP} precision.rules=[{{precision:fp32,from_step:2}}]", 1, 0, []),
    ],
)
def test_the_summary_tells_what_was_missed_from_what_was_spared(overrides, coverage, missed, layers):
    facts = found(overrides)
    assert (facts["coverage"], facts["missed"]) == pytest.approx((coverage, missed))
    assert (facts["missed_layers"], facts["warning"] is None) == (layers, coverage > 0 and not missed)


def test_convolutions_that_are_turned_off_are_missed_and_a_run_that_began_so_stays_so():
    began = found(f"{LENET} {STEP} precision.convolutions=false")
    assert (began["missed"], began["missed_layers"]) == (pytest.approx(1 - began["coverage"]), ["conv2", "conv1"])
    assert found(f"{LENET} precision=mxfp8 train.max_steps=2")["layers"] == began["layers"] == ["fc1", "fc2"]


def tiny_cnn():
    return nn.Sequential(nn.Conv1d(2, 4, 3), nn.Flatten(), nn.Linear(24, 64), nn.Linear(64, 2))


def test_a_stored_state_without_convolutions_goes_on_without_them():
    x = torch.randn(4, 2, 8)
    with torch.random.fork_rng():
        then = quantize(tiny_cnn(), "nvfp4", convolutions=False)
    now = quantize(tiny_cnn(), "nvfp4")
    assert not torch.equal(now(x), then(x))
    precision.load_state_dict(now, precision.state_dict(then))
    assert torch.equal(now(x), then(x))


def test_a_stored_ensemble_without_convolutions_goes_on_without_them():
    def ensemble():
        return Ensemble(tiny_cnn, lambda m, x: m(x).square().mean(), sgd, [0], precision="mxfp8")

    def sgd(model, _):
        return torch.optim.SGD(model.parameters(), lr=0.0)

    x, saved, resumed = torch.randn(4, 2, 8), ensemble(), ensemble()
    saved.step(x)
    state = {name: t[:, 1:] if name.startswith("history/") else t for name, t in saved.state_dict().items()}
    resumed.load_state_dict(state)
    expected = quantize(saved.member(0), "mxfp8", convolutions=False)(x).square().mean()
    assert resumed.step(x).item() == pytest.approx(expected.item(), rel=1e-5)


class Distilling(nn.Module):
    """Frozen layers, a teacher, an output that the loss does not take, and a block that is computed twice."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.frozen, self.teacher = nn.Linear(8, 16).requires_grad_(False), nn.Linear(8, 24)
        self.first, self.block, self.aside = nn.Linear(16, 32), nn.Linear(32, 24), nn.Linear(32, 40)
        self.reentrant = reentrant

    def forward(self, x):
        with torch.no_grad():
            target = self.teacher(x)
        x = self.first(self.frozen(x))
        self.aside(x)
        y = self.block(x) if self.reentrant is None else checkpoint(self.block, x, use_reentrant=self.reentrant)
        return (y - target).square().mean()


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("spared", ["frozen", "teacher", "first", "block", "aside"])
def test_only_the_matmuls_that_run_count(spared, reentrant):
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model(torch.ones(4, 8)).backward()
        return counter.get_total_flops()

    model = Distilling(reentrant)
    matmuls = {"frozen": 1, "teacher": 1, "first": 2, "block": 3, "aside": 1}[spared]
    expected = matmuls * 2 * 4 * model.get_submodule(spared).weight.numel() / flops(Distilling())
    with precision.health(quantize(model, "mxfp8", exclude=[spared])) as health:
        model(torch.ones(4, 8)).backward()
    assert (health.coverage, health.left) == (pytest.approx(1 - expected), {spared: pytest.approx(expected)})


def test_a_plan_for_a_model_with_frozen_layers_still_quantises_what_it_promises(command):
    frozen = f"{MLP} model.hidden=[32,32] model.freeze=[hidden] train.max_steps=2 accelerator=cpu"
    status, said = command(f"sensitivity {frozen} precision=nvfp4 sensitivity.batches=1 output_dir=found")
    assert status == 0, said
    plan = Path("found/plan.txt").read_text()
    assert command(f"train {frozen} precision=nvfp4 {plan} output_dir=planned")[0] == 0
    run(frozen, "exact")
    assert not same_bits(weights("planned"), weights("exact"))
    layers = json.loads(Path("found/sensitivity.json").read_text())["layers"]
    shares = {layer["name"]: layer["flops"] for layer in layers}
    assert shares["head"] == pytest.approx(2 * 32 * 4 / (128 * 32 + 32 * 32 + 2 * 32 * 4))


def test_scoring_counts_only_forward_matmuls(command):
    rule = "precision.rules=[{precision:fp32,passes:[forward]}]"
    assert found(f"{MLP} {STEP} {rule}")["coverage"] > 0.5
    assert command("evaluate run=run accelerator=cpu output=scores.json")[0] == 0
    assert json.loads(Path("scores.json").read_text())["precision"]["coverage"] == 0


def test_health_covers_all_of_the_model_that_it_is_given():
    model = nn.Sequential(nn.Embedding(90, 16), nn.Sequential(nn.Linear(16, 10), nn.Linear(10, 16)), nn.Linear(16, 90))
    model[2].weight = model[0].weight
    quantize(model[1], "nvfp4")
    with precision.health(model) as health:
        model(torch.arange(8)).sum().backward()
    assert (health.coverage, health.left) == (pytest.approx(20 / 110), {"2": pytest.approx(90 / 110)})
    assert list(health.layers) == ["0", "1"]


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
def test_experts_that_are_left_alone_count(experts):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=8, num_hidden_layers=1, num_local_experts=4, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=experts)
    with precision.health(quantize(model, "mxfp8", include=["*"], exclude=["*.experts.*"])) as health:
        model(torch.arange(8)[None]).logits.sum().backward()
    routed, others = 2 * 3 * 16 * 24, 4 * 16 * 16 + 16 * 4 + 16 * 8
    assert health.coverage == pytest.approx(others / (routed + others))


@torch.library.custom_op("lockstep_tests::first_expert", mutates_args=())
def first_expert(x: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    return x @ experts[0]


def test_experts_inside_another_librarys_operator_count():
    model = quantize(Routed(), "mxfp8")
    with torch.no_grad(), precision.health(model) as health:
        first_expert(model.widen(torch.ones(5, 3)), model.experts)
    assert health.left == {"experts": pytest.approx(8 / 11)}


def test_a_plan_gives_quantize_the_layers_that_the_command_has(command):
    from lockstep.models.vit import ViT

    overrides = f"{VIT} precision=nvfp4 precision.exclude=[blocks.0.mlp.fc1] train.max_steps=0 accelerator=cpu"
    assert command(f"sensitivity {overrides} sensitivity.batches=1 sensitivity.share=0.3 output_dir=found")[0] == 0
    plan = json.loads(Path("found/sensitivity.json").read_text())["plan"]
    for options in ({}, {"convolutions": plan["convolutions"]}):
        model = quantize(ViT((2, 8, 8), 4, depth=2, width=16, patch=4), "nvfp4", rules=plan["rules"], **options)
        with precision.health(model) as health:
            model(torch.randn(2, 2, 8, 8)).sum().backward()
        assert health.coverage == pytest.approx(plan["coverage"])
