"""Rounding against ml_dtypes, at every value and every tie of each format."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

from lockstep.core.world import World
from lockstep.engines.compiling import KEEPS_CASTS, compiled
from lockstep.precision.formats import E2M1, E4M3, E5M2, Format, round_to
from lockstep.precision.half import Half, HalfScope
from lockstep.precision.stochastic import layer_key, noise, pass_key

SMALL = {
    "e4m3": (E4M3, ml_dtypes.float8_e4m3fn),
    "e5m2": (E5M2, ml_dtypes.float8_e5m2),
    "e2m1": (E2M1, ml_dtypes.float4_e2m1fn),
}
HALVES = {"fp16": (torch.float16, np.float16), "bf16": (torch.bfloat16, ml_dtypes.bfloat16)}
modes = pytest.mark.parametrize(
    "mode", [lambda function: function, pytest.param(compiled, marks=pytest.mark.slow)], ids=["eager", "compiled"]
)


def hard_cases(dtype):
    """Every finite value, every midpoint between two, and the fp32 neighbours of both."""
    bits = ml_dtypes.finfo(dtype).bits
    with np.errstate(invalid="ignore"):
        values = np.arange(2**bits, dtype=np.uint16 if bits == 16 else np.uint8).view(dtype).astype(np.float64)
    values = np.unique(values[np.isfinite(values)])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2]).astype(np.float32)
    return np.concatenate([points, np.nextafter(points, np.float32(np.inf)), np.nextafter(points, np.float32(-np.inf))])


@modes
@pytest.mark.parametrize("name", SMALL)
def test_small_formats(name, mode):
    format, dtype = SMALL[name]
    beyond = np.array([1.5 * format.largest, 3e38, np.inf, -np.inf, np.nan], np.float32)
    cases = hard_cases(dtype)
    rounded = mode(lambda x: round_to(format, x))(torch.from_numpy(np.concatenate([cases, beyond]))).numpy()
    np.testing.assert_array_equal(rounded[: len(cases)], cases.astype(dtype).astype(np.float32))
    np.testing.assert_array_equal(rounded[len(cases) :], np.array([1, 1, 1, -1, np.nan]) * format.largest)


class Passing(nn.Module):
    """A matmul that changes nothing but the precision."""

    def forward(self, x):
        return (x[:, None] @ torch.ones(1, 1))[:, 0].float()


@modes
@pytest.mark.parametrize("name", HALVES)
def test_emulated_halves_round_values_and_gradients(name, mode):
    if mode is compiled and not KEEPS_CASTS:
        pytest.skip("this torch is not asked to compile emulated 16 bits")
    dtype, oracle = HALVES[name]
    cases = hard_cases(oracle)
    model = Passing()
    HalfScope(model, Half(dtype, emulated=True), "cpu")
    x = torch.from_numpy(cases).requires_grad_()
    y = mode(lambda x: model(x))(x)
    y.backward(x.detach())
    for rounded in (y.detach(), x.grad):
        np.testing.assert_array_equal(rounded.numpy(), cases.astype(oracle).astype(np.float32))


@pytest.mark.parametrize("name", SMALL)
def test_stochastic_rounding_picks_a_neighbour_without_bias(name):
    format, dtype = SMALL[name]
    grid = np.unique(hard_cases(dtype).astype(dtype).astype(np.float32))
    low, high = torch.from_numpy(grid[:-1]), torch.from_numpy(grid[1:])
    draws = noise(torch.tensor(0), 0, 4000, len(low))
    drawn = round_to(format, low.lerp(high, 0.25).expand(4000, -1), draws)
    assert ((drawn == low) | (drawn == high)).all()
    assert ((drawn == high).float().mean(0) - 0.25).abs().max() < 0.03
    assert torch.equal(round_to(format, low, draws), low.expand(4000, -1))


def test_the_noise_is_uncorrelated_along_a_matmul_and_between_keys():
    def key(step=0, micro_batch=0, rank=0, layer=0):
        return layer_key(pass_key(torch.tensor(7), step, micro_batch, World(rank, 2)), layer)

    keys = [key(), key(step=1), key(micro_batch=1), key(rank=1), key(layer=1)]
    draws = torch.stack([noise(each, 0, 256, 256) for each in keys] + [noise(key(), 1, 256, 256)])
    assert (draws.flatten(1).corrcoef() - torch.eye(6)).abs().max() < 0.02
    many = torch.stack([noise(key(step), 0, 64, 64) for step in range(200)])
    for axes in (1, 2, (1, 2)):  # the variance of a sum is that of independent draws
        sums = many.sum(axes)
        assert (12 * sums.var() * sums.numel() / many.numel()).item() == pytest.approx(1, abs=0.35)


@pytest.mark.parametrize(("bits", "dtype"), [((3, 2), ml_dtypes.float6_e3m2fn), ((2, 3), ml_dtypes.float6_e2m3fn)])
def test_a_format_of_ones_own_rounds_as_ml_dtypes_does(bits, dtype):
    format = Format(*bits)
    values = np.arange(-2048 * format.largest, 2048 * format.largest, dtype=np.float32) / 2048
    assert format.largest == ml_dtypes.finfo(dtype).max
    np.testing.assert_array_equal(round_to(format, torch.from_numpy(values)), values.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_format_without_an_exponent_rounds_to_integers_in_twos_complement(bits):
    values = torch.arange(-300, 300, 0.25)
    assert Format(0, bits - 1).round(values).equal(values.round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1))
