"""The back ends of a quantised matmul. Each computes a @ b.T and accumulates in fp32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.precision.casts import ROW, TENSOR, Block, Cast, QuantizedOperand
from lockstep.precision.formats import E4M3, E5M2, Format
from lockstep.precision.recipes import MX_BLOCK
from lockstep.precision.scales import TWO_LEVELS

CPU_HAS_ROWWISE = torch.__version__ >= "2.14"  # the oldest seen to have it; 2.9 does not
_HAS_CUDA_12_9 = tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)
_HAS_BLOCKWISE = hasattr(F, "scaled_mm") and _HAS_CUDA_12_9
_ROWWISE_GIVES_ANY_TYPE = torch.__version__ >= "2.14"  # the oldest seen to give fp32; 2.11 does not
# F.scaled_mm came with torch 2.10. But 2.11 lacks it on a CPU, and its compiler makes the operands of a backward pass
# row-major, which CUDA refuses. 2.14 is the oldest seen to do both right.
PUBLIC_MATMUL = torch.__version__ >= "2.14"
_BF16_MANTISSA_BITS = 7
_MX_RULES = ("mx_ceil", "mx_floor")
_POWERS_OF_TWO = ("power_of_two", *_MX_RULES)
_ALIGNMENT = 16
_MX, _RUN, _TILE = (1, MX_BLOCK), (1, 128), (128, 128)
# For the blocks of the two operands, the first compute capability that multiplies them, and the first that does not.
_CAPABILITIES = {
    (TENSOR, TENSOR): ((8, 9), None),
    (ROW, ROW): ((9, 0), None),
    (_RUN, _TILE): ((9, 0), (10, 0)),
    (_RUN, _RUN): ((9, 0), (10, 0)),
    (_MX, _MX): ((10, 0), None),
}


def emulated(a: QuantizedOperand, b: QuantizedOperand, casts: tuple[Cast, Cast], dtype: torch.dtype) -> Tensor:
    """A matmul of the rounded operands that adds in fp32, which holds the product of two 8-bit values exactly."""
    is_outer_product = a.inner == 1  # whose result the compiler would round to bf16
    if _adds_bf16_in_fp32(a.values.device) and _fits_bf16(casts[0]) and _fits_bf16(casts[1]) and not is_outer_product:
        (left, left_scale) = _in_bf16(a, casts[0])
        (right, right_scale) = _in_bf16(b, casts[1])
        return (_bf16_matmul(left, right.mT) * (left_scale * right_scale.mT)).to(dtype)
    if a.inverse_scale.ndim == b.inverse_scale.ndim == 0:
        return (a.values @ b.values.mT * (a.inverse_scale * b.inverse_scale)).to(dtype)
    return (a.dequantized() @ b.dequantized().mT).to(dtype)


def _fits_bf16(cast: Cast) -> bool:
    """Whether bf16 holds every value that the cast gives, but for a scale that can wait until after the matmul."""
    if cast.scale in TWO_LEVELS:  # the product of two significands has the bits of both
        return cast.format.mantissa_bits + E4M3.mantissa_bits + 1 <= _BF16_MANTISSA_BITS
    is_exact = cast.scale in _POWERS_OF_TWO or cast.block in (TENSOR, ROW)
    return is_exact and cast.format.mantissa_bits <= _BF16_MANTISSA_BITS


def _adds_bf16_in_fp32(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


def _in_bf16(operand: QuantizedOperand, cast: Cast) -> tuple[Tensor, Tensor]:
    """The operand as a matrix in bf16 times an fp32 scale, which is one number or a column of them."""
    values = operand.values
    inverse_scale = operand.inverse_scale
    if cast.block in (TENSOR, ROW):
        column = inverse_scale.view(1, 1) if cast.block == TENSOR else inverse_scale[..., 0, 0]
        return operand.unblocked(values).bfloat16(), column
    unit = inverse_scale.new_ones(()) if operand.unit is None else operand.unit
    return operand.unblocked(values * (inverse_scale / unit)).bfloat16(), unit.view(1, 1)


def _bf16_matmul(left: Tensor, right: Tensor) -> Tensor:
    """With an fp32 result, since one in bf16 would be rounded both before and after it is scaled."""
    if left.ndim == 3:
        return torch.bmm(left, right, torch.float32)
    return torch.bmm(left[None], right[None], torch.float32)[0]


def _vmapped_bmm(info: Any, dims: Any, left: Tensor, right: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
    left, right = (
        (each.expand(info.batch_size, *each.shape) if dim is None else each.movedim(dim, 0)).flatten(0, 1)
        for each, dim in zip((left, right), dims, strict=False)
    )
    return torch.bmm(left, right, dtype).unflatten(0, (info.batch_size, -1)), 0


# Without a rule, vmap would loop over the members.
if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::bmm.dtype", "FuncTorchBatched"):
    torch.library.register_vmap("aten::bmm.dtype", _vmapped_bmm)


def is_blockwise(casts: tuple[Cast, Cast]) -> bool:
    """Whether only `F.scaled_mm` multiplies these."""
    return casts[0].block == _RUN


def unquantized(a: Tensor, b: Tensor, precision: torch.dtype, dtype: torch.dtype) -> Tensor:
    """Off a GPU, the rounded operands are multiplied in fp32: most CPUs are 20 times slower in 16 bits."""
    working = precision if a.is_cuda else torch.float32
    return (a.to(precision).to(working) @ b.to(precision).to(working).mT).to(precision).to(dtype)


def obstacle(casts: tuple[Cast, Cast], device: torch.device, dtype: torch.dtype) -> str:
    """Why `scaled_mm` cannot multiply operands that are cast like this, to a result in `dtype`; empty if it can."""
    left, right = casts
    blocks = (left.block, right.block)
    if not (_dtype(left.format) and _dtype(right.format)):
        return "formats other than E4M3 and E5M2 are emulated on every device"
    mx_scales = left.scale in _MX_RULES and right.scale in _MX_RULES
    e5m2_fits = right.format == E4M3 and (left.format == E4M3 or blocks != (_MX, _MX))
    if blocks not in _CAPABILITIES or (left.block == _MX and not mx_scales) or not e5m2_fits:
        return "torch has no matmul for these blocks, scales and formats"
    if device.type != "cuda":
        runs = left.block == TENSOR or (left.block == ROW and CPU_HAS_ROWWISE)
        return "" if runs else "torch has no such matmul on this device"
    first, beyond = _CAPABILITIES[blocks]
    found = torch.cuda.get_device_capability(device)
    if found < first or (beyond and found >= beyond):
        return f"these matmuls need compute capability {first[0]}.{first[1]}, not {found[0]}.{found[1]}"
    if left.block == _RUN and not _HAS_BLOCKWISE:
        return "blockwise matmuls need torch 2.10 with CUDA 12.9"
    by_cublas = found[0] == 9 and _HAS_CUDA_12_9  # and otherwise by torch's own kernel
    if left.block == ROW and dtype != torch.bfloat16 and not (by_cublas or _ROWWISE_GIVES_ANY_TYPE):
        return "on this GPU, row-wise matmuls need precision.around=bf16 or torch 2.14"
    return ""


def _dtype(format: Format) -> torch.dtype | None:
    return torch.float8_e4m3fn if format == E4M3 else torch.float8_e5m2 if format == E5M2 else None


def scaled_mm(
    a: QuantizedOperand, b: QuantizedOperand, casts: tuple[Cast, Cast], dtype: torch.dtype, fast: bool = False
) -> Tensor:
    """torch's FP8 matmul, on operands padded with zeros to the sizes that CUDA takes, with `fast` accumulation."""
    block = casts[0].block
    left = _operand(a, casts[0], pad_rows=block == _RUN)
    right = _operand(b, casts[1], pad_rows=True).T
    check_cuda_rules(left, right)
    if block == TENSOR:
        return _kernel(left, right, a.inverse_scale, b.inverse_scale, block, dtype, fast)[:, : b.rows]
    scale_a, scale_b = a.inverse_scale[:, 0, :, 0], b.inverse_scale[:, 0, :, 0]
    if block == _RUN:
        return _blockwise(left, right, scale_a, scale_b, casts[1].block == _TILE, dtype)[: a.rows, : b.rows]
    if block == ROW:
        scale_a, scale_b = _row_major(scale_a), _with_rows(scale_b, right.shape[1]).reshape(1, -1)
    else:
        scale_a, scale_b = _tiled(scale_a), _tiled(scale_b)
    return _kernel(left, right, scale_a, scale_b, block, dtype, fast)[:, : b.rows]


def _kernel(
    left: Tensor, right: Tensor, scale_a: Tensor, scale_b: Tensor, block: Block, dtype: torch.dtype, fast: bool
) -> Tensor:
    if not PUBLIC_MATMUL:
        return torch._scaled_mm(left, right, scale_a, scale_b, out_dtype=dtype, use_fast_accum=fast)
    if block == _MX:
        kind = F.ScalingType.BlockWise1x32
        tiled = F.SwizzleType.SWIZZLE_32_4_4
        return F.scaled_mm(left, right, scale_a, kind, scale_b, kind, tiled, tiled, output_dtype=dtype)
    kind = F.ScalingType.TensorWise if block == TENSOR else F.ScalingType.RowWise
    return F.scaled_mm(left, right, scale_a, kind, scale_b, kind, output_dtype=dtype, use_fast_accum=fast)


def _operand(quantized: QuantizedOperand, cast: Cast, pad_rows: bool) -> Tensor:
    values = quantized.values if cast.block == TENSOR else quantized.values.flatten(2).flatten(0, 1)
    padded = F.pad(values, (0, -values.shape[1] % _ALIGNMENT, 0, -values.shape[0] % _ALIGNMENT if pad_rows else 0))
    return _row_major(padded.to(_dtype(cast.format)))


def _row_major(matrix: Tensor) -> Tensor:
    """`contiguous` would leave any stride to an axis of size 1, and CUDA looks at it."""
    return matrix.flatten().view(matrix.shape)


def _with_rows(inverse_scales: Tensor, rows: int) -> Tensor:
    return F.pad(inverse_scales, (0, 0, 0, rows - len(inverse_scales)), value=1.0)


def _blockwise(
    left: Tensor, right: Tensor, scale_a: Tensor, scale_b: Tensor, tiles: bool, dtype: torch.dtype
) -> Tensor:
    """cuBLAS reads these scales by columns. Without the padding of those for tiles, its answer is wrong."""
    scale_a = _row_major(_with_rows(scale_a, len(left)).T).T
    if tiles:
        scale_b = _row_major(F.pad(scale_b, (0, -scale_b.shape[1] % 4), value=1.0)).T
    else:
        scale_b = _row_major(_with_rows(scale_b, right.shape[1]).T).T
    kernel = _opaque_blockwise_kernel if torch.compiler.is_compiling() else _blockwise_kernel
    return kernel(left, right, scale_a, scale_b, tiles, dtype)


def _blockwise_kernel(
    left: Tensor, right: Tensor, scale_a: Tensor, scale_b: Tensor, tiles: bool, dtype: torch.dtype
) -> Tensor:
    runs: F.ScalingType = F.ScalingType.BlockWise1x128
    kind_b = F.ScalingType.BlockWise128x128 if tiles else runs
    return F.scaled_mm(left, right, scale_a, runs, scale_b, kind_b, output_dtype=dtype)


# Inductor would turn this `F.scaled_mm` into `torch._scaled_mm`, which wants the right operand's scales laid out in
# another way and refuses these. It leaves an operation of our own alone, and the tag makes it keep every stride.
_opaque_blockwise_kernel = torch.library.custom_op(
    "lockstep::blockwise_mm", _blockwise_kernel, mutates_args=(), tags=[torch.Tag.needs_exact_strides]
)


@_opaque_blockwise_kernel.register_fake
def _blockwise_result(
    left: Tensor, right: Tensor, scale_a: Tensor, scale_b: Tensor, tiles: bool, dtype: torch.dtype
) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1], dtype=dtype)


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
    assert not left.dtype == right.dtype == torch.float8_e5m2, "both operands are E5M2"
    if torch.compiler.is_dynamo_compiling():
        # If a backward pass reads a stride, Dynamo abandons its trace and starts again, but leaves autocast as the
        # abandoned trace had set it, which is off. The compiled code keeps the strides of the eager one.
        return
    assert left.stride() == (inner, 1), "the left operand is not row-major"
    assert right.stride() == (1, inner), "the right operand is not column-major"
