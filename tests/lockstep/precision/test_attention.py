"""Attention's own matmuls, against torch's attention and against rounding by torch's own float8 types."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from lockstep import quantize
from lockstep.models.gpt import GPT
from lockstep.precision import Cast, Format, Recipe, health, unquantize
from lockstep.precision.recipes import RECIPES
from tests.support import distance

FINE = Recipe.of(Cast(Format(5, 10), block=(1, 32), scale="mx_ceil"))  # which rounds by 2e-4


class Attention(nn.Module):
    def forward(self, *operands, **options):
        return F.scaled_dot_product_attention(*operands, **options)


def drawn(heads=4, tokens=40):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(2, count, tokens, 16, generator=generator) for count in (4, heads, heads, 4)]


def passes(attention, operands, **options):
    *inputs, g = (each.clone().requires_grad_() for each in operands)
    torch.manual_seed(0)
    y = attention(*inputs, **options)
    return y.detach(), *torch.autograd.grad(y, inputs, g)


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.1},
        {"is_causal": True, "enable_gqa": True},
        {"attn_mask": torch.arange(40)[:, None] > torch.arange(40)},  # under which the first query sees nothing
        {"attn_mask": torch.linspace(-3, 3, 40).expand(2, 1, 40, 40)},
        {"dropout_p": 0.3},
        {"attn_mask": causal_upper_left(40, 40)},
        {"attn_mask": causal_lower_right(40, 40)},
    ],
    ids=["scale", "grouped heads", "mask", "bias", "dropout", "upper left", "lower right"],
)
def test_it_is_torchs_attention_but_for_the_rounding(options):
    operands = drawn(2 if "enable_gqa" in options else 4)
    fine, coarse = (
        passes(quantize(Attention(), each, attention=True), operands, **options) for each in (FINE, "mxfp8")
    )
    expected = passes(Attention(), operands, **options)
    assert max(map(distance, fine, expected)) < 1e-3
    assert all(0.02 < error < 0.15 for error in map(distance, coarse, expected))


def test_fp8_rounds_the_six_tensors_that_transformer_engine_does():
    def rounded(tensor, dtype=torch.float8_e4m3fn):
        scale = torch.finfo(dtype).max / tensor.abs().max()
        return (tensor * scale).to(dtype).float() / scale

    operands = drawn()
    q, k, v = map(rounded, operands[:3])
    g = rounded(operands[3], torch.float8_e5m2)
    p = (q @ k.mT / 4).softmax(-1)
    dp = g @ v.mT
    ds = rounded(p * (dp - (dp * p).sum(-1, keepdim=True)) / 4, torch.float8_e5m2)
    expected = rounded(p) @ v, ds @ k, ds.mT @ q, rounded(p).mT @ g
    ours = passes(quantize(Attention(), "fp8_current", attention=True), operands)
    assert max(map(distance, ours, expected)) < 1e-3  # a few values that round the other way; unrounded is 5e-2


@pytest.mark.parametrize("name", ["fp8", "fp8_rowwise", "fp8_blockwise", "mxfp8", "mxfp4", "nvfp4", "quartet2", "int8"])
def test_no_token_sees_a_later_one(name):
    """Delayed scales come from earlier steps. NVFP4 has a scale for the tensor, so here its amax stays as it is."""
    operands = drawn()
    for each in operands:
        each[0, 0, 0, 0] = 9
    attention = quantize(Attention(), RECIPES[name], attention=True)
    passes(attention, operands, is_causal=True)
    torch.optim.SGD([torch.zeros(1)]).step()
    changed = [torch.cat([each[..., :21, :], 1.7 * each[..., 21:, :].flip(-1)], -2) for each in operands]
    with torch.no_grad():
        before, after = (attention(*each[:3], is_causal=True) for each in (operands, changed))
    assert torch.equal(before[..., :21, :], after[..., :21, :])
    assert not torch.equal(before[..., 21, :], after[..., 21, :])


def measured(model, *inputs):
    with health(model) as found:
        model(*inputs).square().mean().backward()
    return found


def test_its_share_of_the_flops_is_known_whether_or_not_it_is_quantised():
    tokens = torch.randint(32, (2, 64))
    weights, attention = 12 * 32 * 32 + 32 * 32, 2 * 64 * 32  # multiplications for a token
    share = attention / (attention + weights)
    for arguments, coverage in (
        ({}, 1),
        ({"attention": True}, 1),
        ({"attention": True, "exclude": ["*_pv"]}, 1 - share / 2),
    ):
        found = measured(quantize(GPT(32, 32, 1, 2), "mxfp8", **arguments), tokens)
        assert (found.attention, found.coverage) == pytest.approx((share, coverage))
    assert ("blocks.0.attn.sdpa_qk" in found.layers, list(found.left)) == (True, ["blocks.0.attn.sdpa_pv"])


def test_attention_that_is_written_out_is_missed():
    class ByHand(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            return (x @ x.mT).softmax(-1) @ x

    found = measured(quantize(ByHand(8, 8), "mxfp8", attention=True), torch.randn(2, 8, 8).requires_grad_())
    assert (found.attention, found.coverage) == pytest.approx((2 / 3, 1 / 3))


def test_torchs_own_layer_is_quantised_in_evaluation_too_and_can_be_undone():
    plain, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(2, 9, 16)
    model = quantize(copy.deepcopy(plain), "mxfp4", attention=True, include=["*.sdpa_*"])
    with torch.no_grad():
        assert distance(model(x), plain(x)) > 1e-3
        assert torch.equal(unquantize(model)(x), plain(x))


def test_the_compiler_leaves_alone_the_attention_that_is_excluded():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Attention(), Attention()

        def forward(self, x):
            return self.second(self.first(x, x, x), x, x, is_causal=True)

    torch.compiler.reset()
    model = quantize(Twice(), "mxfp8", attention=True, exclude=["first.*"])
    tokens = drawn()[0]
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(tokens), model(tokens))
