"""The back ends of a quantised matmul. Each computes a @ b.T and accumulates in fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.precision.formats import E5M2
from lockstep.precision.scaling import Quantized

_ALIGNMENT = 16


def emulated(a: Quantized, b: Quantized, dtype: torch.dtype) -> Tensor:
    """An fp32 matmul of the rounded operands. fp32 holds the product of two 8-bit values exactly."""
    with torch.autocast(a.values.device.type, enabled=False):
        if a.inverse_scale.ndim == b.inverse_scale.ndim == 0:
            return (a.values @ b.values.T * (a.inverse_scale * b.inverse_scale)).to(dtype)
        return (a.dequantized() @ b.dequantized().T).to(dtype)


def scaled_mm(a: Quantized, b: Quantized, dtype: torch.dtype) -> Tensor:
    """torch's FP8 matmul, on operands padded with zeros to the sizes that CUDA takes."""
    left, right = a.values.flatten(1), b.values.flatten(1)
    columns, inner = right.shape
    extra_columns, extra_inner = -columns % _ALIGNMENT, -inner % _ALIGNMENT
    left = F.pad(left, (0, extra_inner)).to(a.format.dtype).contiguous()
    right = F.pad(right, (0, extra_inner, 0, extra_columns)).to(b.format.dtype).contiguous().T
    check_cuda_rules(left, right)
    # With more than one scale a tensor, CUDA writes bf16 only. `Precision.on` sees to that.
    if a.inverse_scale.ndim == 0:
        inverse_scales = a.inverse_scale, b.inverse_scale
    elif a.inverse_scale.ndim == 2:
        inverse_scales = (
            a.inverse_scale.contiguous(),
            F.pad(b.inverse_scale, (0, 0, 0, extra_columns), value=1.0).reshape(1, -1),
        )
    else:
        inverse_scales = _tiled(a.inverse_scale[..., 0]), _tiled(b.inverse_scale[..., 0])
    return torch._scaled_mm(left, right, *inverse_scales, out_dtype=dtype)[:, :columns]


def _tiled(inverse_scales: Tensor) -> Tensor:
    """MX scales [rows, blocks] as cuBLAS reads them: E8M0, in tiles of 128 by 4 whose rows interleave 32 apart."""
    padded = F.pad(inverse_scales, (0, -inverse_scales.shape[1] % 4, 0, -inverse_scales.shape[0] % 128), value=1.0)
    tiles = padded.reshape(len(padded) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4)
    return tiles.flatten().to(torch.float8_e8m0fnu)


def check_cuda_rules(left: Tensor, right: Tensor) -> None:
    """The CPU kernel takes any operands, so without this a matmul that passed here could still fail on a GPU."""
    inner, columns = right.shape
    assert inner % _ALIGNMENT == 0, f"the inner dimension {inner} is no multiple of {_ALIGNMENT}"
    assert columns % _ALIGNMENT == 0, f"the column count {columns} is no multiple of {_ALIGNMENT}"
    assert left.stride(1) == 1, "the left operand is not row-major"
    assert right.stride(0) == 1, "the right operand is not column-major"
    assert not left.dtype == right.dtype == E5M2.dtype, "both operands are E5M2"
