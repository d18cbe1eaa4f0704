"""Current, row-wise, blockwise and MX scaling and the integers against torchao's emulation, forward and backward."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from lockstep.precision import RECIPES, matmuls
from lockstep.precision.casts import quantize_operand
from tests.lockstep.precision.layer import (
    CURRENT,
    MXFP4,
    MXFP8,
    ROWWISE,
    SUMMATION,
    errors,
    hard_operands,
    operands,
    through,
    varied,
)

if torch.__version__ < "2.11":
    pytest.skip("torchao 0.18 does not import beside this torch", allow_module_level=True)

from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.utils import from_blocked
from torchao.prototype.quantized_training import int8_mixed_precision, quantize_int8_rowwise
from torchao.quantization.qat import FakeQuantizedLinear, IntxFakeQuantizeConfig
from torchao.quantization.quantize_.common import KernelPreference


def products_of(layer, x, w, g):
    weight = next(layer.parameters())
    weight.data = w.clone()
    x = x.clone().requires_grad_()
    y = layer(x)
    y.backward(g)
    return y.detach(), x.grad, weight.grad


@pytest.mark.parametrize(
    ("recipe", "name"), [(CURRENT, "tensorwise"), (ROWWISE, "rowwise")], ids=["current", "rowwise"]
)
def test_equals_torchao_float8(recipe, name):
    for seed in range(25):
        x, w, g = operands(seed)
        settings = replace(Float8LinearConfig.from_recipe_name(name), emulate=True)
        layer = convert_to_float8_training(nn.Linear(*w.shape[::-1], bias=False), config=settings)
        expected = products_of(layer, x, w, g)
        assert errors(through(recipe, x, w, g), expected) < SUMMATION, seed
        assert errors(through(MXFP4, x, w, g), expected) > 1e-3, "the check must be able to fail"


@pytest.mark.parametrize("kind", ["normal", "eight decades"])
def test_int8_codes_and_scales_equal_torchaos(kind):
    x = hard_operands(200, 300)[kind]
    ours = quantize_operand(x, RECIPES["int8"].forward[0])
    codes, inverse_scales = quantize_int8_rowwise(x)
    assert ours.unblocked(ours.values).equal(codes.float())
    assert ours.inverse_scale.flatten().equal(inverse_scales)


def test_int8_equals_torchaos_mixed_precision_layer():
    settings = int8_mixed_precision.Int8MixedPrecisionTrainingConfig()
    for seed in range(10):
        x, w, g = operands(seed)
        layer = int8_mixed_precision.Int8MixedPrecisionTrainingLinear(*w.shape[::-1], bias=False, config=settings)
        assert errors(through(RECIPES["int8"], x, w, g), products_of(layer, x, w, g)) < SUMMATION, seed


def test_int4_weights_equals_torchaos_fake_quantised_layer():
    for seed in range(10):
        x, w, g = operands(seed, multiple=32)
        settings = IntxFakeQuantizeConfig(torch.int4, group_size=32, is_symmetric=True)
        layer = FakeQuantizedLinear(*w.shape[::-1], bias=False, weight_config=settings)
        ours, theirs = through(RECIPES["int4_weights"], x, w, g), products_of(layer, x, w, g)
        rounded = quantize_operand(w, RECIPES["int4_weights"].forward[1])
        assert rounded.dequantized().equal(layer.weight_fake_quantizer(w))
        stopped = theirs[2] == 0  # torchao gives no gradient to a weight at the very end of the range, and we do
        assert set(rounded.unblocked(rounded.values)[stopped].tolist()) <= {-8, 7}
        assert errors(ours._replace(dw=ours.dw * ~stopped), theirs) < SUMMATION, seed


def test_mxfp8_equals_torchao_layer():
    for seed in range(25):
        x, w, g = operands(seed, multiple=32)
        layer = MXFP8Linear(*w.shape[::-1], bias=False, kernel_preference=KernelPreference.EMULATED)
        assert errors(through(MXFP8, x, w, g), products_of(layer, x, w, g)) < SUMMATION, seed


@pytest.mark.parametrize(("name", "dtype"), [("mxfp8", torch.float8_e4m3fn), ("mxfp4", torch.float4_e2m1fn_x2)])
@pytest.mark.parametrize(("rule", "mode"), [("mx_ceil", "RCEIL"), ("mx_floor", "FLOOR")])
def test_mx_equals_torchao_tensors_along_each_inner_dimension_at_any_size(name, dtype, rule, mode):
    recipe = varied(name, scale=rule, stochastic=False)

    def rounded(matrix):
        padded = nn.functional.pad(matrix, (0, -matrix.shape[1] % 32)).contiguous()
        return MXTensor.to_mx(padded, dtype, 32, ScaleCalculationMode[mode]).dequantize(torch.float32).double()

    for seed in range(25):
        x, w, g = operands(seed)
        expected = [rounded(a) @ rounded(b).T for a, b in ((x, w), (g, w.T), (g.T, x.T))]
        assert errors(through(recipe, x, w, g), expected) < SUMMATION, seed


@pytest.mark.parametrize("sizes", [(1, 21, 10), (17, 64, 32), (257, 200, 130)])
def test_mx_operands_reach_the_kernel_in_cublas_layout(sizes, monkeypatch):
    """The CPU has no MX kernel. In its place stand torch's check of the shapes, and torchao's reading of the scales."""
    kernel = matmuls._kernel

    def stand_in(a, b, scale_a, scale_b, block, _dtype, fast):
        kernel(*(t.to("meta") for t in (a, b, scale_a, scale_b)), block, torch.bfloat16, fast)
        left, right = (
            values.float() * from_blocked(scale.float(), len(values), a.shape[1] // 32).repeat_interleave(32, 1)
            for values, scale in ((a, scale_a), (b.T, scale_b))
        )
        return left @ right.T

    monkeypatch.setattr(matmuls, "_kernel", stand_in)
    x, w, g = operands(0, sizes=sizes)
    assert errors(through(MXFP8, x, w, g, emulated=False), through(MXFP8, x, w, g)[:3]) < SUMMATION


@pytest.mark.parametrize("kind", hard_operands(1, 1))
def test_blockwise_codes_and_scales_equal_torchaos(kind):
    kernels = pytest.importorskip("torchao.prototype.blockwise_fp8_training.kernels")  # which imports Triton
    x = hard_operands(256, 384)[kind]
    references = (kernels.torch_blockwise_scale_act_quant_lhs, kernels.torch_blockwise_scale_weight_quant)
    for cast, reference in zip(varied("fp8_blockwise", scale="exact").forward, references, strict=True):
        codes, inverse_scales = reference(x)
        ours = quantize_operand(x, cast)
        assert torch.equal(ours.unblocked(ours.values), codes.float())
        assert torch.equal(ours.inverse_scale[:, 0, :, 0], inverse_scales)
