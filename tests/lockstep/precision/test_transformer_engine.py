"""NVFP4, four-over-six and delayed scaling against TransformerEngine's own Python references, from `make test-all`."""

import importlib
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch

from lockstep.precision import RECIPES
from lockstep.precision.casts import quantize_operand
from lockstep.precision.delayed import History, Window
from tests.lockstep.precision.layer import SUMMATION, errors, hard_operands, operands, through, varied

SOURCE = Path(sys.prefix) / "te-reference/transformer_engine"
NVFP4 = varied("nvfp4", stochastic=False)  # their reference rounds to nearest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SOURCE.is_dir(), reason="needs make .venv/te-reference")]


def package(name):
    """Without its `__init__.py`, which would load the CUDA libraries."""
    module = ModuleType(name)
    module.__path__ = [str(SOURCE.joinpath(*name.split(".")[1:]))]
    return module


class Quantizer:
    def __init__(self, rowwise, columnwise):
        self.rowwise_usage, self.columnwise_usage = rowwise, columnwise


@pytest.fixture(scope="module")
def te():
    torchs = "transformer_engine.pytorch"
    modules = {name: package(name) for name in ("transformer_engine", torchs, f"{torchs}.custom_recipes")}
    for name in ("transformer_engine_torch", "transformer_engine.common.recipe", f"{torchs}.constants"):
        modules[name] = MagicMock()
    modules |= {f"{torchs}.{name}": MagicMock() for name in ("utils", "tensor", "tensor.utils")}
    modules[f"{torchs}.jit"] = SimpleNamespace(jit_fuser=lambda function: function)
    storage = type("Storage", (), {})
    modules[f"{torchs}.quantized_tensor"] = SimpleNamespace(Quantizer=Quantizer, QuantizedTensorStorage=storage)
    importlib.import_module("torch._dynamo")  # now, since the patch forgets whatever is imported under it
    with patch.dict(sys.modules, modules):
        for name in [name for name in sys.modules if name.startswith("transformer_engine") and name not in modules]:
            del sys.modules[name]  # the stand-in of other tests
        nvfp4 = importlib.import_module(f"{torchs}.custom_recipes.reference_nvfp4")
        delayed = importlib.import_module(f"{torchs}.quantization")
    return SimpleNamespace(nvfp4=nvfp4, update=delayed._amax_and_scale_update)


def reference(te, x, tile=(1, 16), hadamard=False, error=None):
    """The codes and the inverse scales of `x` by rows and by columns. Only the columns get the Hadamard transform.

    `error` asks for four-over-six.
    """
    options = {"nvfp4_use_4over6": True, "nvfp4_e4m3_max": 256, "nvfp4_4over6_err_mode": error} if error else {}
    format = te.nvfp4.reference_utils.Fp4Formats.E2M1
    made = te.nvfp4.NVFP4QuantizerRef(format, quant_tile_shape=tile, with_rht=hadamard, **options).quantize(x)
    sides = [(made.data, made.scale, made.global_amax_row), (made.data_t, made.scale_t, made.global_amax_col)]
    return [
        (
            te.nvfp4.cast_from_fp4x2(codes, torch.float32),
            scales.float() * (1 / torch.div(1536.0 if error else 2688.0, amax)),
        )
        for codes, scales, amax in sides
    ]


@pytest.mark.parametrize("kind", hard_operands(1, 1))
def test_nvfp4_codes_and_scales_equal_the_references(te, kind):
    x = hard_operands(128, 96)[kind]
    (input, weight), rotated = NVFP4.forward, NVFP4.weight_gradient[1]
    tiles = reference(te, x, (16, 16))
    cases = [
        (x, input, reference(te, x)[0]),
        (x, weight, tiles[0]),
        (x.T, weight, tiles[1]),
        (x.T, rotated, reference(te, x.float(), hadamard=True)[1]),  # we rotate bf16 in fp32
    ]
    for operand, cast, (codes, inverse_scales) in cases:
        ours = quantize_operand(operand, cast)
        assert torch.equal(ours.unblocked(ours.values), codes)
        assert torch.equal(ours.inverse_scale[:, 0, :, 0].repeat_interleave(cast.block[0], 0), inverse_scales)


@pytest.mark.parametrize("kind", [*hard_operands(1, 1), "ties"])
@pytest.mark.parametrize("tile", [(1, 16), (16, 16)])
@pytest.mark.parametrize(("name", "error"), [("nvfp4_4over6", "MAE"), ("quartet2", "MSE")])
def test_four_over_six_codes_and_scales_equal_the_references(te, name, error, tile, kind):
    """Among few distinct values, the two errors are often equal but for the order of their sums."""
    kinds = hard_operands(256, 192)
    x = (3 * kinds["normal"]).round() / 10 if kind == "ties" else kinds[kind]
    cast = replace(RECIPES[name].forward[0], block=tile)
    for operand, (codes, inverse_scales) in zip((x, x.T), reference(te, x, tile, error=error), strict=True):
        ours = quantize_operand(operand, cast)
        assert torch.equal(ours.unblocked(ours.values), codes)
        assert torch.equal(ours.inverse_scale[:, 0, :, 0].repeat_interleave(tile[0], 0), inverse_scales)


@pytest.mark.parametrize(("name", "error"), [("nvfp4", None), ("nvfp4_4over6", "MAE")])
def test_an_nvfp4_layer_multiplies_the_references_operands(te, name, error):
    def rounded(x, **options):
        return [(codes * scales.repeat_interleave(16, 1)).double() for codes, scales in reference(te, x, **options)]

    for seed in range(10):
        x, w, g = operands(seed, multiple=16)
        (_, x_columns), (g_rows, g_columns) = rounded(x, hadamard=True), rounded(g, hadamard=True)
        x_rows = rounded(x, error=error)[0]
        w_rows, w_columns = rounded(w, tile=(16, 16), error=error)
        assert w_columns.T.equal(w_rows)
        expected = (x_rows @ w_rows.T, g_rows @ w_rows, g_columns @ x_columns.T)
        assert errors(through(varied(name, stochastic=False), x, w, g), expected) < SUMMATION
        assert errors(through(varied(name, stochastic=False, transform=None), x, w, g), expected) > 0.01


@pytest.mark.parametrize("window", [Window(1), Window(4, margin=2), Window(4, most_recent=True)])
def test_delayed_scales_follow_the_references_rule(te, window):
    amaxes = (4 * torch.randn(30, 3, generator=torch.Generator().manual_seed(0))).exp2()
    amaxes[[5, 12, 20], 1] = torch.tensor([0.0, torch.inf, 1e-38])
    algorithm = "most_recent" if window.most_recent else "max"
    recipe = SimpleNamespace(amax_compute_algo=algorithm, scaling_factor_compute_algo=None, margin=window.margin)
    ours, history, scales = History.start(1, window.steps, "cpu"), torch.zeros(window.steps, 3), torch.ones(3)
    for amax in amaxes:
        history[0] = amax
        te.update(history, scales, torch.tensor(448.0), recipe)  # a tensor, so that it divides as their kernel does
        ours = ours.after(amax[None], torch.tensor(448.0), window)
        assert torch.equal(ours.scales[0], scales)
