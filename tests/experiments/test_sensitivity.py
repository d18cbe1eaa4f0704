import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lockstep import quantize
from lockstep.parity.sensitivity import damage, spared
from lockstep.precision.coverage import Coverage
from lockstep.precision.recipes import PASSES
from tests.library import PRECISIONS
from tests.support import VIT, summary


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


def trial(seed, planted):
    torch.manual_seed(seed)
    model = nn.Sequential(*(Offset(6.0 * (number == planted)) for number in range(6)))
    x, labels = torch.randn(64, 32), torch.randint(32, (64,))
    return model, lambda: F.cross_entropy(model(x), labels), [f"{number}.linear" for number in range(6)]


@pytest.mark.parametrize("name", ["nvfp4", "fp8"])
def test_a_planted_sensitive_layer_ranks_first(name):
    found = 0
    for seed in range(20):
        model, loss, layers = trial(seed, seed % 6)
        damages = damage(model, loss, PRECISIONS[name], layers, seed)
        found += max(layers, key=lambda layer: sum(damages[layer, each] for each in PASSES)) == layers[seed % 6]
    assert found >= 19


def test_the_damages_of_single_matmuls_add_up_to_that_of_the_whole_model():
    model, loss, layers = trial(0, None)
    damages = damage(model, loss, PRECISIONS["mxfp8"], layers)
    assert damages[layers[0], "input_gradient"] < 1e-12  # nothing before it trains
    exact = torch.autograd.grad(loss(), list(model.parameters()))
    quantize(model, "mxfp8")
    rounded = torch.autograd.grad(loss(), list(model.parameters()))
    by_layer = [torch.cat([grad.flatten() for grad in grads]).view(6, -1) for grads in (exact, rounded)]
    whole = ((by_layer[1] - by_layer[0]).square().sum(1) / by_layer[0].square().sum(1)).mean().item()
    assert sum(damages.values()) == pytest.approx(whole, rel=0.2)


def test_the_plan_spares_the_most_damage_for_each_flop_and_keeps_its_share():
    low = {(layer, each): share for layer, share in (("large", 0.2), ("small", 0.1)) for each in PASSES}
    coverage = Coverage({"large": 0.6, "small": 0.3, "convolution": 0.1}, low, {})
    damages = {("large", "forward"): 3.0, ("small", "forward"): 2.0, ("small", "weight_gradient"): 1.0}
    assert spared(damages, coverage, 0.7) == ([("small", "forward"), ("small", "weight_gradient")], pytest.approx(0.7))
    assert spared(damages, coverage, 0.6) == ([("small", "forward"), ("large", "forward")], pytest.approx(0.6))


def test_train_takes_the_plan_and_measures_the_coverage_that_it_promised(command):
    overrides = f"{VIT} precision=nvfp4 train.max_steps=4"
    status, said = command(f"sensitivity {overrides} sensitivity.batches=2 sensitivity.share=0.5 output_dir=found")
    assert status == 0, said
    result = json.loads(Path("found/sensitivity.json").read_text())
    damages = [layer["damage"] for layer in result["layers"]]
    assert (len(damages), damages) == (8, sorted(damages, reverse=True))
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
