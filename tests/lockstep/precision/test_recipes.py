"""Delayed scaling against a NumPy statement of it, the torch back end, and the edges of every recipe."""

import ml_dtypes
import numpy as np
import pytest
import torch

from lockstep.precision import matmuls
from lockstep.precision.delayed import History, Window, delayed_ranges
from lockstep.precision.formats import E4M3
from lockstep.precision.matmuls import CPU_HAS_ROWWISE
from lockstep.precision.recipes import RECIPES
from tests.lockstep.precision.layer import (
    CURRENT,
    DELAYED,
    MXFP4,
    ROWWISE,
    SUMMATION,
    errors,
    operands,
    through,
    varied,
)
from tests.support import distance

every_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def moved(history, result, recipe, window=None):
    ranges = delayed_ranges([[recipe]], torch.device("cpu"))
    return history.after(result.readings[None, :, 0], ranges, window or Window())


class TransformerEngineTensor:
    """The delayed-scaling state of one tensor, laid out as TransformerEngine has it: slot 0 is the current step."""

    def __init__(self, dtype, length, margin, most_recent):
        self.dtype, self.largest = dtype, np.float32(ml_dtypes.finfo(dtype).max)
        self.history, self.scale = np.zeros(length, np.float32), np.float32(1)
        self.margin, self.most_recent = margin, most_recent

    def cast(self, values):
        self.history[0] = np.abs(values).max()
        return (
            np.clip(values * self.scale, -self.largest, self.largest).astype(self.dtype).astype(np.float64) / self.scale
        )

    def update(self):
        amax = self.history[0] if self.most_recent else self.history.max()
        self.history = np.roll(self.history, -1)
        self.history[0] = 0
        if amax > 0 and np.isfinite(amax):
            with np.errstate(over="ignore"):
                self.scale = min(self.largest / amax / np.float32(2**self.margin), np.finfo(np.float32).max)


@pytest.mark.parametrize("emulated", [True, False], ids=["emulated", "torch"])
@pytest.mark.parametrize("seed", range(12))
def test_delayed_scaling_equals_transformer_engines_rule(seed, emulated):
    length, margin, most_recent, hybrid = (1, 2, 5)[seed % 3], seed % 4 // 2 * 2, seed % 5 == 0, seed % 2 == 0
    recipe = DELAYED if hybrid else varied("fp8", format=E4M3)
    dtypes = [ml_dtypes.float8_e4m3fn] * 2 + [ml_dtypes.float8_e5m2 if hybrid else ml_dtypes.float8_e4m3fn]
    oracle = [TransformerEngineTensor(dtype, length, margin, most_recent) for dtype in dtypes]
    history = History.start(1, length, torch.device("cpu"))._replace(scales=torch.ones(1, 3))  # where theirs start
    for step in range(12):
        x, w, g = operands(100 * seed + step)
        g = g * (step != 6)  # a step without a gradient
        result = through(recipe, x, w, g, history.scales[0], emulated)
        qx, qw, qg = (state.cast(values.numpy()) for state, values in zip(oracle, (x, w, g), strict=True))
        for ours, theirs in zip(result[:3], (qx @ qw.T, qg @ qw, qg.T @ qx), strict=True):
            assert np.linalg.norm(ours.numpy() - theirs) <= SUMMATION * np.linalg.norm(theirs)
        history = moved(history, result, recipe, Window(length, margin, most_recent))
        for state in oracle:
            state.update()
        assert history.scales[0].tolist() == [state.scale for state in oracle]


@pytest.mark.parametrize("rows", [1, 7, 16, 17])
@pytest.mark.parametrize("recipe", [DELAYED, CURRENT, ROWWISE], ids=["delayed", "current", "rowwise"])
def test_the_torch_back_end_pads_to_cudas_sizes_and_moves_no_amax(recipe, rows, monkeypatch):
    if recipe is ROWWISE and not CPU_HAS_ROWWISE:
        pytest.skip("this torch has no row-wise matmul on a CPU")
    shapes, kernel = [], matmuls._kernel
    monkeypatch.setattr(matmuls, "_kernel", lambda a, b, *rest: shapes.append(b.shape) or kernel(a, b, *rest))
    x, w, g = operands(rows, sizes=(rows, 21, 10))
    scales = torch.stack([100 / t.abs().max() for t in (x, w, g)])
    real = through(recipe, x, w, g, scales, emulated=False)
    assert shapes == [(32, 16), (16, 32), (32 if rows == 17 else 16, 32)]
    assert errors(real, through(recipe, x, w, g, scales)[:3]) < SUMMATION
    assert real.readings[:, 0].tolist() == [t.abs().max() for t in (x, w, g)]


@pytest.mark.parametrize(
    ("inner", "columns", "column_major", "dtype", "complaint"),
    [
        (8, 16, True, torch.float8_e4m3fn, "inner"),
        (16, 8, True, torch.float8_e4m3fn, "column count"),
        (16, 16, False, torch.float8_e4m3fn, "column-major"),
        (16, 16, True, torch.float8_e5m2, "E5M2"),
    ],
)
def test_cudas_rules_are_asserted_on_the_cpu(inner, columns, column_major, dtype, complaint):
    right = torch.zeros(columns, inner, dtype=dtype).T
    with pytest.raises(AssertionError, match=complaint):
        matmuls.check_cuda_rules(torch.zeros(3, inner, dtype=dtype), right if column_major else right.contiguous())


@every_recipe
@pytest.mark.parametrize("size", [0.0, 1e-38])
def test_zero_and_tiny_operands_stay_finite_and_so_does_the_step_after(recipe, size):
    x, w, g = (torch.randn(8, 8) for _ in range(3))
    first = through(recipe, x * size, w, g * size)
    scales = moved(History.start(1, 4, torch.device("cpu")), first, recipe).scales[0]
    assert all(t.isfinite().all() for t in (*first[:3], scales, *through(recipe, 10 * x, w, g, scales)[:3]))


def test_a_thousandfold_spike_saturates_and_the_next_scale_fits_it():
    x, w, g = (torch.randn(32, 32) for _ in range(3))
    history = History.start(1, 4, torch.device("cpu"))
    results = []
    for factor in (1, 1000, 1000):
        results.append(through(DELAYED, factor * x, w, g, history.scales[0]))
        history = moved(history, results[-1], DELAYED)
    assert results[1].y.isfinite().all() and results[1].readings[0, 2] > 0.99  # noqa: PT018
    assert results[2].readings[0, 2] == 0
    assert distance(results[2].y, 1000 * x @ w.T) < 0.06


@every_recipe
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_saturation_hides_no_overflow(recipe, bad):
    x, w, g = (torch.randn(8, 8) for _ in range(3))
    g[3, 3] = bad
    assert not any(t.isfinite().all() for t in through(recipe, x, w, g)[1:3])
    assert not through(recipe, g, w, x).y.isfinite().all()


@every_recipe
def test_small_gradients_are_scaled_before_they_are_rounded(recipe):
    x, w, g = torch.randn(64, 64), torch.randn(64, 64), 1e-9 * torch.randn(64, 64)
    result = through(recipe, x, w, g, torch.tensor([64.0, 64.0, 1e13]))
    assert errors(result, (x @ w.T, g @ w, g.T @ x)) < (0.25 if recipe.forward[1].format.largest < 8 else 0.07)


def test_stochastic_gradients_average_to_the_true_ones():
    x, w, g = torch.ones(32, 32), torch.eye(32), torch.randn(32, 32)  # exact in four bits, so dx is the rounded g
    mean = sum(through(RECIPES["mxfp4"], x, w, g, key=key).dx for key in range(200)) / 200
    assert distance(mean, g) < 0.02 < 0.1 < distance(through(MXFP4, x, w, g).dx, g)


def test_readings_equal_a_count_by_hand():
    x = torch.tensor([[0.0, 1e-5, 0.3, 1.0, 3.0, -500.0]])
    scales = torch.tensor([2.0, 1.0, 1.0])
    amax, scale, saturated, flushed, snr = through(DELAYED, x, torch.ones(2, 6), torch.ones(1, 2), scales).readings[0]
    rounded = torch.tensor([[0, 0, 0.3125, 1, 3, -224]])
    assert [amax, scale, saturated, flushed] == pytest.approx([500, 2, 1 / 5, 1 / 5])
    assert snr == pytest.approx(20 * (x.norm() / (x - rounded).norm()).log10().item())


@pytest.mark.skipif(not hasattr(torch.nn.functional, "scaled_mm"), reason="this torch has no blockwise matmul")
@pytest.mark.parametrize("sizes", [(1, 21, 10), (130, 640, 257)])
def test_blockwise_operands_reach_the_kernel_in_cublas_layout(sizes, monkeypatch):
    """The CPU has no such kernel. In its place stand the shapes and strides that torch's CUDA source asks for."""
    kinds = torch.nn.functional.ScalingType

    def stand_in(a, b, scale_a, kind_a, scale_b, kind_b, output_dtype):
        (m, k), n = a.shape, b.shape[1]
        assert (kind_a, scale_a.shape, scale_a.stride()) == (kinds.BlockWise1x128, (m, k // 128), (1, m))
        if kind_b == kinds.BlockWise128x128:
            padded = -(k // -512) * 4
            assert (scale_b.shape, scale_b.stride()) == ((padded, n // 128), (1, padded))
            scale_b = scale_b[: k // 128].T.repeat_interleave(128, 0)
        else:
            assert (scale_b.shape, scale_b.stride()) == ((n, k // 128), (1, n))
        return (a.float() * scale_a.repeat_interleave(128, 1)) @ (b.float() * scale_b.repeat_interleave(128, 1).T)

    monkeypatch.setattr(torch.nn.functional, "scaled_mm", stand_in)
    recipe, (x, w, g) = RECIPES["fp8_blockwise"], operands(0, sizes=sizes)
    assert errors(through(recipe, x, w, g, emulated=False), through(recipe, x, w, g)[:3]) < SUMMATION
