"""The back ends of a quantised product. Each computes a @ b.T and accumulates in fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.precision.formats import E5M2
from lockstep.precision.scaling import Quantized

_ALIGNMENT = 16


def emulated(a: Quantized, b: Quantized, dtype: torch.dtype) -> Tensor:
    """An fp32 product of the rounded operands. fp32 holds the product of two 8-bit values exactly."""
    with torch.autocast(a.values.device.type, enabled=False):
        if a.step.ndim == b.step.ndim == 0:
            return (a.values @ b.values.T * (a.step * b.step)).to(dtype)
        return (a.dequantized() @ b.dequantized().T).to(dtype)


def scaled_mm(a: Quantized, b: Quantized, dtype: torch.dtype) -> Tensor:
    """torch's FP8 product, on operands padded with zeros to the sizes that CUDA takes."""
    columns, inner = b.values.shape
    extra_columns, extra_inner = -columns % _ALIGNMENT, -inner % _ALIGNMENT
    left = F.pad(a.values, (0, extra_inner)).to(a.format.dtype).contiguous()
    right = F.pad(b.values, (0, extra_inner, 0, extra_columns)).to(b.format.dtype).contiguous().T
    check_cuda_rules(left, right)
    if a.step.ndim == 0:
        return torch._scaled_mm(left, right, a.step, b.step, out_dtype=dtype)[:, :columns]
    # CUDA's row-wise kernel writes bf16 only. `Precision.on` refuses this back end around anything else.
    right_step = F.pad(b.step, (0, 0, 0, extra_columns), value=1.0).reshape(1, -1)
    return torch._scaled_mm(left, right, a.step.contiguous(), right_step, out_dtype=dtype)[:, :columns]


def check_cuda_rules(left: Tensor, right: Tensor) -> None:
    """The CPU kernel takes any operands, so without this a product that passed here could still fail on a GPU."""
    inner, columns = right.shape
    assert inner % _ALIGNMENT == 0, f"the inner dimension {inner} is no multiple of {_ALIGNMENT}"
    assert columns % _ALIGNMENT == 0, f"the column count {columns} is no multiple of {_ALIGNMENT}"
    assert left.stride(1) == 1, "the left operand is not row-major"
    assert right.stride(0) == 1, "the right operand is not column-major"
    assert not left.dtype == right.dtype == E5M2.dtype, "both operands are E5M2"
