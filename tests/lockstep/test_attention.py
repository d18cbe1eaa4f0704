"""The native attention kernel, against the formula in float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from lockstep.native import attention
from lockstep.native.attention import fast_attention
from lockstep.native.build import supported
from tests.support import distance

pytestmark = pytest.mark.skipif("avx512" not in supported(), reason="the kernel needs AVX-512")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """It is tested on every CPU that can run it, and not only where it is chosen."""
    made, call = [], attention._call
    monkeypatch.setattr(attention, "prefers_onednn", lambda: True)
    monkeypatch.setattr(attention, "_call", lambda *arguments: made.append(call(*arguments)))
    return made


def formula(query, key, value, is_causal=False, scale=None):
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    visible = torch.ones(scores.shape[-2:], dtype=torch.bool)
    return scores.masked_fill(~(visible.tril() if is_causal else visible), -torch.inf).softmax(-1) @ value


def both_passes(function, tensors, gradient, **options):
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*tensors, **options)
    return output.detach(), *torch.autograd.grad(output, tensors, gradient)


@pytest.mark.parametrize("seed", range(40))
def test_it_is_as_exact_as_torchs_and_has_its_layouts(seed, calls):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch, heads, features = rng.randint(1, 3), rng.randint(1, 3), rng.choice([1, 8, 16, 24, 64, 70])
    queries, keys = rng.choices([32, 33, 47, 100, 257], k=2)
    options = {"is_causal": rng.random() < 0.5, "scale": rng.choice([None, 0.3, 4.0])}

    def heads_of(tokens):
        padded = F.pad(torch.randn(batch, tokens, heads, features), (1, 2), value=torch.nan)[..., 1:-2].transpose(1, 2)
        return rng.choice([padded, padded.contiguous()])

    *tensors, gradient = map(heads_of, (queries, keys, keys, queries))
    exact = both_passes(formula, [tensor.double() for tensor in tensors], gradient.double(), **options)
    torchs = both_passes(F.scaled_dot_product_attention, tensors, gradient, **options)
    with fast_attention():
        ours = both_passes(F.scaled_dot_product_attention, tensors, gradient, **options)
    assert len(calls) == 2
    for own, theirs, right in zip(ours, torchs, exact, strict=True):
        assert distance(own, right) < 3 * distance(theirs, right) + 1e-7
        assert own.stride() == theirs.stride()


def test_no_token_sees_a_later_one_and_threads_change_no_bit():
    query, key, value = torch.randn(3, 2, 3, 50, 16)
    threads = torch.get_num_threads()
    with fast_attention():
        before = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        key[:, :, 21:], value[:, :, 21:] = 1e3 * key[:, :, 21:], 1e30
        torch.set_num_threads(threads + 4)
        try:
            after = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        finally:
            torch.set_num_threads(threads)
    assert before[:, :, :21].equal(after[:, :, :21])


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_an_overflow_shows_in_the_output(which, special):
    tensors = torch.rand(3, 1, 1, 40, 16)
    tensors[which, 0, 0, 7, 3] = special
    with fast_attention():
        assert F.scaled_dot_product_attention(*tensors).isfinite().equal(formula(*tensors).isfinite())


@pytest.mark.parametrize("kind", ["mask", "grouped heads", "bf16", "one query", "no compiler", "after the context"])
def test_the_rest_is_left_to_torch(kind, calls, monkeypatch):
    query, key, value = torch.randn(3, 2, 4, 40, 16, dtype=torch.bfloat16 if kind == "bf16" else torch.float32)
    options = {"attn_mask": torch.rand(40, 40) < 0.5} if kind == "mask" else {}
    if kind == "grouped heads":
        key, value, options = key[:, :2], value[:, :2], {"enable_gqa": True}
    if kind == "no compiler":
        monkeypatch.setattr(attention, "_library", lambda: None)
    query = query[:, :, :1] if kind == "one query" else query
    arguments = F.scaled_dot_product_attention, (query, key, value), torch.randn_like(query)
    expected = both_passes(*arguments, **options)
    with fast_attention():
        found = None if kind == "after the context" else both_passes(*arguments, **options)
    assert all(map(torch.equal, found or both_passes(*arguments, **options), expected))
    assert not calls
