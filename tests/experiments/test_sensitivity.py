import copy
import itertools
import json
from collections import Counter, OrderedDict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lockstep import UserError, precision, quantize, sensitivity
from lockstep.parity.sensitivity import spared
from lockstep.precision.recipes import PASSES
from tests.support import VIT, summary

pytestmark = pytest.mark.usefixtures("without_pages")


class Offset(nn.Module):
    """A linear layer whose input has a large constant in some features, and whose bias takes it out again.

    In fp32 that changes no output, so only trying the low precision can find it.
    """

    def __init__(self, size):
        super().__init__()
        self.linear = nn.Linear(32, 32)
        self.register_buffer("offset", size * (torch.arange(32) % 8 == 0))
        self.linear.bias.data -= self.linear.weight.data @ self.offset

    def forward(self, x):
        return x + self.linear(F.layer_norm(x, [32]) + self.offset).tanh()


def trial(seed, planted=None, depth=6):
    torch.manual_seed(seed)
    model = nn.Sequential(*(Offset(6.0 * (number == planted)) for number in range(depth)))
    return model, [(torch.randn(64, 32), torch.randint(32, (64,)))]


def objective(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def damage_of(model, batch, **arguments):
    """By its definition, for layers of one size."""
    exact = torch.autograd.grad(objective(model, batch), list(model.parameters()))
    rounded = torch.autograd.grad(objective(quantize(model, **arguments), batch), list(model.parameters()))
    precision.unquantize(model)
    by_layer = [torch.cat([grad.flatten() for grad in grads]).view(len(model), -1) for grads in (exact, rounded)]
    return ((by_layer[1] - by_layer[0]).square().sum(1) / by_layer[0].square().sum(1)).mean().item()


@pytest.mark.parametrize(("name", "depth", "groups"), [("nvfp4", 6, 24), ("fp8", 6, 24), ("nvfp4", 16, 4)])
def test_a_planted_sensitive_layer_ranks_first(name, depth, groups):
    for seed in range(3):
        model, batches = trial(seed, planted := seed * depth // 3, depth)
        assert sensitivity(model, objective, batches, name, groups=groups).layers[0].name == f"{planted}.linear"


def test_each_damage_is_that_of_its_matmul_alone_and_they_add_up_to_that_of_the_whole_model():
    model, batches = trial(0)
    layers = {layer.name: layer for layer in sensitivity(model, objective, batches, "mxfp8").layers}
    assert layers["0.linear"].passes["input_gradient"] == 0  # nothing before it trains
    for name, found in layers["3.linear"].passes.items():
        others = [{"precision": "fp32", "passes": [other for other in PASSES if other != name]}]
        alone = damage_of(model, batches[0], precision="mxfp8", include=["3.linear"], rules=others)
        assert found == pytest.approx(alone, rel=1e-2)
    whole = damage_of(model, batches[0], precision="mxfp8")
    assert sum(layer.damage for layer in layers.values()) == pytest.approx(whole, rel=0.2)


def test_a_deeper_model_takes_no_more_passes_and_its_plan_is_what_quantize_does():
    calls = Counter()

    def counted(model, batch):
        calls[len(model)] += 1
        return objective(model, batch)

    for depth in (8, 32):
        model, batches = trial(0, 5, depth)
        plan = sensitivity(model, counted, batches, "nvfp4", groups=6, share=0.7, exclude=["1.*"])
    assert calls[8] == calls[32] <= 2 * 6 + 3
    assert any(layer.grouped for layer in plan.layers)
    everywhere = damage_of(model, batches[0], precision="nvfp4", exclude=["1.*"])
    assert damage_of(model, batches[0], **plan.arguments) < 0.5 * everywhere
    with precision.health(quantize(model, **plan.arguments)) as health:
        objective(model, batches[0]).backward()
    assert 0.7 <= health.coverage == pytest.approx(plan.coverage)


def test_further_arguments_reach_quantize_so_that_attention_is_ranked_and_planned():
    torch.manual_seed(0)
    model, batch = nn.TransformerEncoderLayer(32, 1, 32, batch_first=True), torch.randn(2, 32, 32)
    plan = sensitivity(model, lambda model, x: F.mse_loss(model(x), x), [batch], "mxfp8", attention=True)
    products = [layer for layer in plan.layers if "sdpa" in layer.name]
    assert (len(products), all(all(layer.passes.values()) for layer in products)) == (2, True)
    with precision.health(quantize(model, **plan.arguments)) as health:
        F.mse_loss(model(batch), batch).backward()
    assert health.coverage == pytest.approx(plan.coverage)


def test_the_model_its_gradients_and_the_generator_are_left_as_they_were():
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 32)).eval()
    model[0].requires_grad_(False)
    grad = model[3].weight.grad = torch.ones(32, 32)
    batches = itertools.repeat(trial(0)[1][0])
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    plan = sensitivity(model, objective, batches, "mxfp8", max_batches=2)
    assert 0 < plan.layers[0].damage < 0.02  # other dropout masks would give about 1
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert (model.training, model[0].weight.requires_grad, model[3].bias.grad) == (False, False, None)
    assert model[3].weight.grad is grad
    assert grad.eq(1).all()


@pytest.mark.pages
def test_a_saved_plan_has_a_page_and_replaces_nothing_else():
    model, batches = trial(0)
    model = nn.Sequential(OrderedDict({"<b>": model}))
    plan = sensitivity(model, objective, batches, "nvfp4")
    page = plan.save("plan").read_text()
    assert ("&lt;b&gt;.*.linear" in page, "<b>.0" in page, f"{plan.coverage:.1%}" in page) == (True, False, True)
    with pytest.raises(UserError, match="something other"):
        plan.save(".")


def test_the_plan_spares_the_most_damage_for_each_flop_and_keeps_its_share():
    flops = {(layer, each): share for layer, share in (("large", 0.2), ("small", 0.1)) for each in PASSES}
    damages = {("large", "forward"): 3.0, ("small", "forward"): 2.0, ("small", "weight_gradient"): 1.0}
    assert spared(damages, flops, 0.7) == [("small", "forward"), ("small", "weight_gradient")]
    assert spared(damages, flops, 0.6) == [("small", "forward"), ("large", "forward")]


@pytest.mark.pages
def test_train_takes_the_plan_and_measures_the_coverage_that_it_promised(command):
    overrides = f"{VIT} precision=nvfp4 train.max_steps=4"
    status, said = command(f"sensitivity {overrides} sensitivity.batches=2 sensitivity.share=0.5 output_dir=found")
    assert status == 0, said
    result = json.loads(Path("found/sensitivity.json").read_text())
    damages = [layer["damage"] for layer in result["layers"]]
    assert (len(damages), damages) == (8, sorted(damages, reverse=True))
    assert result["layers"][0]["name"] in Path("found/report.html").read_text()
    status, said = command(f"train {overrides} output_dir=run {Path('found/plan.txt').read_text()}")
    assert status == 0, said
    assert 0.5 <= summary("run")["precision"]["coverage"] == pytest.approx(result["plan"]["coverage"])
    assert result["plan"]["coverage"] < 0.55


@pytest.mark.parametrize(
    ("overrides", "message"),
    [("", "fp32 quantises no layer"), ("precision=fp8 sensitivity.share=0.99", "asks for more")],
)
def test_refusals(command, overrides, message):
    status, said = command(f"sensitivity {VIT} {overrides} output_dir=found")
    assert (status, message in said, Path("found").exists()) == (2, True, False)
