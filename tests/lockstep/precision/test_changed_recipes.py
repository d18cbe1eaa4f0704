"""The parts that a recipe is changed with, and Quartet II, which is made of them."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import scipy.linalg
import torch
from torch import nn

from lockstep import UserError, quantize
from lockstep.precision import RECIPES, UNQUANTIZED, Cast, Format, RandomHadamard, Recipe, stochastic
from lockstep.precision.arithmetic import Arithmetic, Scaling
from lockstep.precision.casts import ROW, TENSOR, quantize_operand
from lockstep.precision.formats import E2M1, E4M3
from lockstep.precision.recipes import Rule, recipe_at, with_casts
from lockstep.precision.rotations import hadamard, random_hadamard
from tests.lockstep.precision.layer import SUMMATION, errors, operands, through
from tests.support import ROOT, cli, distance, run, same_bits, weights

QUARTET = RECIPES["quartet2"]
ROUNDED = replace(UNQUANTIZED, from_forward=True)
DRAWS = 1000


def test_a_random_rotation_is_hadamards_matrix_after_signs_that_differ_by_key():
    signs = torch.stack([stochastic.signs(torch.tensor(key), 128) for key in range(100)])
    assert signs.abs().eq(1).all()
    assert signs.mean().abs() < 0.03
    assert (signs @ signs.T / 128 - torch.eye(100)).abs().max() < 0.45
    expected = signs[7, :, None] * torch.from_numpy(scipy.linalg.hadamard(128)) / 128**0.5
    assert distance(random_hadamard(torch.eye(128), 128, torch.tensor(7)), expected) < SUMMATION


def bias_and_variance(recipe, spread=torch.abs):
    """Of both gradients, against those of the model with rounded operands, and over their squared norms."""
    torch.manual_seed(0)
    x, w, g = torch.randn(128, 16), torch.randn(128, 16), torch.randn(128, 128) * spread(torch.randn(128, 128))
    g = g + 0.3 * x @ w.T  # a real gradient is no pure noise
    rounded_x, rounded_w = (quantize_operand(each, recipe.forward[0]).dequantized() for each in (x, w))
    exact = torch.stack([g @ rounded_w, g.T @ rounded_x])
    arithmetic = Arithmetic(recipe, "emulated")

    def gradients(key):
        scaling = Scaling(None, key)
        both = arithmetic.input_gradient(g, w, scaling, x.dtype), arithmetic.weight_gradient(g, x, scaling)
        return torch.stack([each.values for each in both])

    drawn = torch.vmap(gradients)(torch.arange(DRAWS))
    size = exact.square().sum((1, 2))
    return (drawn.mean(0) - exact).square().sum((1, 2)) / size, drawn.var(0).sum((1, 2)) / size


def with_backward(**changes):
    return with_casts(QUARTET, lambda _, cast: replace(cast, **changes) if cast.transform else cast)


def test_quartets_gradient_is_unbiased_and_varies_less_than_under_stochastic_rounding():
    bias, variance = bias_and_variance(QUARTET)
    assert (bias < 1.2 * variance / DRAWS).all()  # without any bias, the mean's squared error is variance / DRAWS
    _, stochastic_variance = bias_and_variance(with_backward(scale="two_level", stochastic=True))
    assert (variance < 0.6 * stochastic_variance).all()
    nearest_bias, nearest_variance = bias_and_variance(with_backward(scale="two_level"))
    assert (nearest_bias > 3 * nearest_variance / DRAWS).all(), "the check must be able to fail"


def test_beside_huge_outliers_quartets_bias_stays_below_a_hundredth():
    """One round of signs is no uniformly random rotation, which shows where a single value outweighs its run."""
    assert (bias_and_variance(QUARTET, torch.exp)[0].sqrt() < 0.01).all()


@pytest.mark.parametrize("transform", [None, hadamard, RandomHadamard(32)], ids=["plain", "fixed", "random"])
def test_a_backward_pass_can_take_the_very_operands_of_the_forward_pass(transform):
    cast = Cast(E2M1, (1, 16), "two_level", stochastic=True, transform=transform)
    recipe = Recipe((cast, cast), (UNQUANTIZED, ROUNDED), (UNQUANTIZED, ROUNDED))
    x, w, g = (torch.randn(shape) for shape in ((20, 32), (24, 32), (20, 24)))
    result = through(recipe, x, w, g, key=3)
    rounded_w = through(recipe, x[:1].expand(24, 32), w, torch.eye(24), key=3).dx
    rounded_x = through(recipe, x, w[:20], torch.eye(20), key=3).dw
    assert errors(result, (rounded_x @ rounded_w.T, g @ rounded_w, g.T @ rounded_x)) < SUMMATION
    assert min(distance(rounded_x, x), distance(rounded_w, w)) > 0.05


def test_where_a_rule_spares_the_forward_pass_the_backward_pass_starts_unrounded():
    recipe = recipe_at(RECIPES["int4_weights"], [Rule.parse({"precision": "fp32", "passes": ["forward"]})], "", 1)
    x, w, g = operands(0)
    assert errors(through(recipe, x, w, g), (x @ w.T, g @ w, g.T @ x)) < SUMMATION


def test_an_unquantised_operand_reads_as_undamaged():
    snr = through(RECIPES["int4_weights"], *(torch.randn(64, 64) for _ in range(3))).readings[:, -1]
    assert snr.tolist() == [200, pytest.approx(21, abs=1), 200]


@pytest.mark.parametrize("block", [TENSOR, ROW, (1, 16), (3, 5)])
def test_a_rule_of_ones_own_gets_each_blocks_values_and_need_not_care_for_zeros_or_overflows(block):
    def exact(blocks, format):
        return torch.tensor(format.largest) / blocks.abs().amax(-1)

    x, w, g = operands(1, sizes=(20, 37, 9))
    x[:3] = 0
    own, built_in = (Recipe.of(Cast(E4M3, block, scale)) for scale in (exact, "exact"))
    assert errors(through(own, x, w, g), through(built_in, x, w, g)[:3]) < SUMMATION
    x[5, 5] = torch.inf
    assert through(own, x, w, g).y[5].isnan().all()


def test_a_rule_that_returns_another_shape_is_refused():
    recipe = Recipe.of(Cast(Format(0, 3), (1, 4), lambda blocks, _: blocks.amax()))
    with pytest.raises(UserError, match=r"must return a tensor shaped \[3, 2\], not one shaped \[\]"):
        quantize(nn.Linear(8, 8), recipe)(torch.ones(3, 8))


@pytest.fixture
def shown():
    """Writes the manual's file, and gives the overrides of its command."""
    pattern = r"```python\n(# clipping\.py\n.*?)```\s*```bash.*?lockstep train (.*?)\n```"
    source, overrides = re.search(pattern, (ROOT / "docs/architecture.md").read_text(), re.DOTALL).groups()
    Path("clipping.py").write_text(source)
    return overrides


@pytest.mark.slow
def test_the_manuals_rule_lowers_the_error_and_its_run_resumes_is_scored_and_knows_its_file(shown, command):
    names = {}
    exec(Path("clipping.py").read_text(), names)
    w = torch.randn(64, 64)
    own, preset = (quantize_operand(w, each.forward[1]) for each in (names["recipe"](), RECIPES["int4_weights"]))
    assert distance(own.dequantized(), w) < distance(preset.dequantized(), w)

    whole = run(f"{shown} train.max_steps=4", "whole")
    assert whole["precision"]["missed"] == 0
    run(f"{shown} train.max_steps=2")
    run(f"{shown} train.max_steps=4")
    assert same_bits(weights("run"), weights("whole"))
    assert command("evaluate run=run allow_custom=true output=own.json")[0] == 0
    assert json.loads(Path("own.json").read_text())["test"]["loss"] == whole["test"]["loss"]

    Path("clipping.py").write_text(Path("clipping.py").read_text().replace("1.2", "1.3"))
    result = cli(f"{shown} train.max_steps=6 output_dir=run")
    assert "clipping.py has changed" in result.stderr
