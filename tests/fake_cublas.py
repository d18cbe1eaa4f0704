"""Stands in for CUDA's matmuls. Each refuses what torch's CUDA source refuses, and reads its scales as cuBLAS does.

The rules are those of ScaledBlas.cpp and GroupedBlas.cpp, in `aten/src/ATen/native/cuda`. The sums are exact to fp32,
which a tensor core's are not.
"""

from itertools import pairwise
from math import ceil
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
WIDE = (torch.bfloat16, torch.float16, torch.float32)


class Matmul(NamedTuple):
    kind: str
    dtype: torch.dtype
    left: Tensor  # [..., rows, inner]
    right: Tensor  # [..., inner, columns]
    scales: tuple[Tensor, ...] = ()  # of both, to be broadcast
    fast: bool = False
    factor: float = 1
    added: Tensor | float = 0
    ends: Tensor | None = None  # of the groups

    @property
    def types(self):
        return self.kind, self.left.dtype, self.right.dtype, self.dtype

    def copied(self):
        """Compiled code goes on to use the operands' memory for something else."""
        scales = tuple(scale.clone() for scale in self.scales)
        return self._replace(left=self.left.clone(), right=self.right.clone(), scales=scales)

    def result(self):
        left, right = self.left.double(), self.right.double()
        if self.ends is not None:
            return _by_group(left, right, self.ends, *self.scales).to(self.dtype)
        if self.scales:
            left, right = left * self.scales[0], right * self.scales[1]
        return (self.factor * (left @ right) + self.added).float().to(self.dtype)


def _plain(capability, left, right, dtype=None):
    assert left.dtype == right.dtype
    assert dtype is None or (left.dtype == torch.bfloat16 and capability >= (8, 0))
    return Matmul("plain", dtype or left.dtype, left, right)


def _with_bias(capability, bias, left, right, beta=1, alpha=1):
    assert bias.dtype == left.dtype
    return _plain(capability, left, right)._replace(factor=alpha, added=beta * bias.double())


def _check_operands(capability, left, right, dtype):
    (_, inner), (_, columns) = left.shape, right.shape
    assert capability >= (8, 9)
    assert (left.dtype, right.dtype) in ((E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3))
    assert dtype in WIDE
    assert (inner % 16, columns % 16) == (0, 0), f"{inner} and {columns} must be multiples of 16"
    assert (left.stride(), right.stride()) == ((inner, 1), (1, inner)), "it multiplies row-major by column-major"
    assert (left.data_ptr() % 16, right.data_ptr() % 16) == (0, 0)


def _is_by_columns(scale, rows, columns):
    strides_fit = scale.stride() == (1, rows) or (columns == 1 and scale.stride() == (1, 1))
    return scale.shape == (rows, columns) and strides_fit


def _scaled_mm(capability, left, right, scale_a, scale_b, bias=None, unused=None, dtype=None, fast=False):
    """The older operator, which Inductor calls. It tells the kind of scaling from the scales' shapes."""
    kinds = F.ScalingType
    if scale_a.dtype == torch.float8_e8m0fnu:
        kind = kinds.BlockWise1x32
    elif scale_a.numel() == scale_b.numel() == 1:
        kind = kinds.TensorWise
    else:
        shapes = scale_a.shape, scale_b.shape
        assert shapes == ((len(left), 1), (1, right.shape[1])), f"Invalid scaling configuration: {shapes}"
        kind = kinds.RowWise
    tiled = [F.SwizzleType.SWIZZLE_32_4_4.value] * (kind == kinds.BlockWise1x32)
    sides = [scale_a], [kind.value], tiled, [scale_b], [kind.value], tiled
    return _scaled_mm_v2(capability, left, right, *sides, bias, dtype, (), fast)


def _scaled_mm_v2(capability, left, right, *arguments):
    (scale_a,), (kind_a,), swizzle_a, (scale_b,), (kind_b,), swizzle_b, bias, dtype, *options = arguments
    _check_operands(capability, left, right, dtype)
    assert bias is None
    (rows, inner), columns = left.shape, right.shape[1]
    kinds = F.ScalingType(kind_a).name, F.ScalingType(kind_b).name
    fast = any(options[1:])
    assert scale_a.dtype == scale_b.dtype == (torch.float8_e8m0fnu if "BlockWise1x32" in kinds else torch.float32)
    match kinds:
        case "TensorWise", "TensorWise":
            scales = scale_a.view(1, 1), scale_b.view(1, 1)
        case "RowWise", "RowWise":
            assert (scale_a.shape, scale_b.shape, right.dtype) == ((rows, 1), (1, columns), E4M3)
            assert (scale_a.is_contiguous(), scale_b.is_contiguous()) == (True, True)
            scales = scale_a, scale_b
        case "BlockWise1x128", "BlockWise1x128" | "BlockWise128x128":
            runs = ceil(inner / 128)
            assert (capability[0], rows % 4, fast) == (9, 0, False)
            assert _is_by_columns(scale_a, rows, runs)
            if kinds[1] == "BlockWise128x128":
                assert _is_by_columns(scale_b, 4 * ceil(runs / 4), ceil(columns / 128))
                scale_b = scale_b.T.repeat_interleave(128, 0)[:columns]
            else:
                assert _is_by_columns(scale_b, columns, runs)
            scales = _spread(scale_a, 128, inner), _spread(scale_b, 128, inner).T
        case "BlockWise1x32", "BlockWise1x32":
            assert capability >= (10, 0)
            assert swizzle_a == swizzle_b == [F.SwizzleType.SWIZZLE_32_4_4.value]
            scales = _untiled(scale_a, rows, inner), _untiled(scale_b, columns, inner).T
        case _:
            raise AssertionError(f"Invalid scaling configuration: {kinds}")
    return Matmul(kinds[0], dtype, left, right, scales, fast)


def _spread(scales, block, inner):
    return scales.repeat_interleave(block, 1)[:, :inner]


def _untiled(scales, rows, inner):
    """Tiles of 128 rows by 4 blocks follow one another, and row r of one starts at 16 * (r % 32) + 4 * (r // 32)."""
    across = ceil(inner / 128)
    assert (scales.numel(), scales.is_contiguous()) == (512 * ceil(rows / 128) * across, True)
    row, block = torch.arange(rows)[:, None], torch.arange(inner) // 32
    places = 512 * (row // 128 * across + block // 4) + 16 * (row % 32) + 4 * (row % 128 // 32) + block % 4
    return scales.flatten().float()[places]


def _grouped_mm(capability, left, right, ends, bias=None, dtype=None):
    if left.dtype == torch.bfloat16:  # for other types, CUDA loops over the groups
        aten._grouped_mm(*(each.to("meta") for each in (left, right, ends)))  # whose shape function has CUDA's rules
    return Matmul("grouped", dtype or left.dtype, left, right, ends=ends)


def _scaled_grouped_mm(capability, left, right, scale_a, scale_b, ends, bias=None, unused=None, dtype=None, fast=False):
    assert (capability[0], left.dtype, right.dtype, dtype) == (9, E4M3, E4M3, torch.bfloat16)
    assert (left.stride(-1), right.stride(-2)) == (1, 1), "it multiplies row-major by column-major"
    aten._scaled_grouped_mm(*(each.to("meta") for each in (left, right, scale_a, scale_b, ends)), out_dtype=dtype)
    assert right.ndim == 3 or not (ends % 16).any(), "each group's inner dimension is a multiple of 16"
    return Matmul("grouped", dtype, left, right, (scale_a, scale_b), fast, ends=ends)


def _by_group(left, right, ends, scale_a=None, scale_b=None):
    """Rows after the last group are left unwritten."""
    groups = [slice(*bounds) for bounds in pairwise([0, *ends.tolist()])]
    if right.ndim == 2:
        result = torch.stack([left[:, group] @ right[group] for group in groups])
        return result if scale_a is None else result * scale_a.view(len(ends), -1, 1) * scale_b.view(len(ends), 1, -1)
    result = left.new_full((len(left), right.shape[2]), torch.nan)
    for expert, group in enumerate(groups):
        result[group] = left[group] @ right[expert] * (1 if scale_a is None else scale_a[group, None] * scale_b[expert])
    return result


KERNELS = {
    aten.mm: _plain,
    aten.bmm: _plain,
    aten.addmm: _with_bias,
    aten._scaled_mm: _scaled_mm,
    aten._scaled_mm_v2: _scaled_mm_v2,
    aten._grouped_mm: _grouped_mm,
    aten._scaled_grouped_mm: _scaled_grouped_mm,
}
