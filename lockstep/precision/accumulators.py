"""FP8 matmuls that add as a GPU's tensor cores do. docs/accumulators.md has the rule's sources.

`add_group` is the rule. It runs on any device, and is the reference for native/tensor_core.cpp.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.core.pieces import is_dtensor
from lockstep.native.build import REFERENCE, path_for
from lockstep.precision import native
from lockstep.precision.casts import DELAYED, ROW, TENSOR, Cast, QuantizedOperand
from lockstep.precision.formats import E4M3, E5M2, Format, floor_power_of_two, smallest_normal

FRACTION_BITS = 13  # of a term, below the group's largest exponent
SUM_BITS = 13  # of a group's sum, below its own leading bit
CHAIN = 128  # products, after which a sum moves to fp32 unless accumulation is fast
_MOST_PRODUCTS = 2**24  # that the reference holds at once
_BELOW_ALL_PRODUCTS = 2.0**-64
_GROUPS = {(9, 0): 32, (8, 9): 16}  # by compute capability
_BLOCKWISE = (((1, CHAIN), (1, CHAIN)), ((1, CHAIN), (CHAIN, CHAIN)))


class Adder(NamedTuple):
    group: int  # how many products one step adds
    is_fast: bool = False

    def in_pass(self, name: str) -> "Adder":
        """TransformerEngine and torchao accumulate fast in the forward pass only."""
        return self if name == "forward" else Adder(self.group)

    def is_that_of(self, device: torch.device) -> bool:
        is_nvidia = device.type == "cuda" and not torch.version.hip
        return is_nvidia and _GROUPS.get(torch.cuda.get_device_capability(device)) == self.group


ADDERS = {"fp32": None, "h100": Adder(32), "h100_fast": Adder(32, is_fast=True), "ada": Adder(16)}


def find_adder(name: Any) -> Adder | None:
    if not isinstance(name, str) or name not in ADDERS:
        raise UserError(f"The accumulator must be one of {', '.join(ADDERS)}, not {name!r}.")
    return ADDERS[name]


def obstacle(casts: tuple[Cast, Cast], adder: Adder) -> str:
    """Why no rule is known for operands that are cast like this, and what to do; empty if one is."""
    blocks = (casts[0].block, casts[1].block)
    if any(cast.format not in (E4M3, E5M2) for cast in casts):
        return "has a rule only for operands in E4M3 or E5M2. Use fp8, fp8_current or fp8_rowwise, or drop it"
    if blocks in _BLOCKWISE:
        return "" if adder == ADDERS["h100"] else f"has no rule for a scale every {CHAIN} values. Use h100"
    if blocks not in ((TENSOR, TENSOR), (ROW, ROW)):
        return f"has no rule for blocks of {blocks[0]} by {blocks[1]}. Use fp8, fp8_current or fp8_rowwise, or drop it"
    return ""


def multiply(a: QuantizedOperand, b: QuantizedOperand, casts: tuple[Cast, Cast], adder: Adder, kernel: str) -> Tensor:
    """a @ b.T in fp32. Scales that change along the inner dimension apply to each chain, and others to the total."""
    formats = (casts[0].format, casts[1].format)
    left, right = a.unblocked(a.values), b.unblocked(b.values)
    width = casts[0].block[1] or a.inner
    parts = (
        sums(left[..., at : at + width], right[..., at : at + width], formats, adder, kernel)
        * (_inverse_scales(a, at // width) * _inverse_scales(b, at // width).mT)
        for at in range(0, a.inner, width)
    )
    return sum(parts, next(parts))


def _inverse_scales(operand: QuantizedOperand, block: int) -> Tensor:
    """As a column."""
    if not operand.inverse_scale.ndim:
        return operand.inverse_scale.view(1, 1)
    height = operand.values.shape[-3]
    return operand.inverse_scale[..., 0, block, :].repeat_interleave(height, -2)[..., : operand.rows, :]


def sums(a: Tensor, b: Tensor, formats: tuple[Format, Format], adder: Adder, kernel: str) -> Tensor:
    """a @ b.T, of fp32 tensors that hold finite values of these formats."""
    least = (smallest_normal(formats[0]), smallest_normal(formats[1]))
    if is_dtensor(a) or torch.compiler.is_exporting():  # both need torch's own operators
        return _reference(a, b, *least, *adder)
    if not a.is_cpu or path_for(kernel) == REFERENCE:
        return _opaque_reference(a, b, *least, *adder)
    left = native.Operand(a, Cast(formats[0], scale=DELAYED), a.new_ones(()))
    right = native.Operand(b, Cast(formats[1], scale=DELAYED), a.new_ones(()))
    return native.matmul(left, right, None, path_for(kernel), adder)[0]


def add_group(total: Tensor, a: Tensor, b: Tensor, least_a: float, least_b: float) -> Tensor:
    """One step of a tensor core: `total` plus the products along the last axis. fp32 holds each result here exactly."""
    top = (_binade(a, least_a) * _binade(b, least_b)).amax(-1).maximum(floor_power_of_two(total))
    unit = top.clamp(min=_BELOW_ALL_PRODUCTS) * 2.0**-FRACTION_BITS
    exact = ((a * b / unit[..., None]).trunc().sum(-1) + (total / unit).trunc()) * unit
    return (exact.view(torch.int32) & -(2 ** (23 - SUM_BITS))).view(torch.float32)


def _binade(values: Tensor, least: float) -> Tensor:
    """2 to the exponent. A subnormal has that of the `least` normal value, and a zero has none."""
    return floor_power_of_two(values).clamp(min=least) * (values != 0)


def _reference(a: Tensor, b: Tensor, least_a: float, least_b: float, group: int, is_fast: bool) -> Tensor:
    inner = a.shape[-1]
    length = inner if is_fast else CHAIN
    results = []
    for rows in a.split(max(1, _MOST_PRODUCTS // (b[..., 0].numel() * group)), -2):
        total = zeros = torch.zeros_like(rows[..., :1] * b[..., :1].mT)
        for start in range(0, inner, length):
            chain = zeros
            for k in range(start, min(start + length, inner), group):
                left, right = rows[..., :, None, k : k + group], b[..., None, :, k : k + group]
                chain = add_group(chain, left, right, least_a, least_b)
            total = total + chain
        results.append(total)
    return torch.cat(results, -2).contiguous()


# A compiler would unroll its loops.
_opaque_reference = torch.library.custom_op("lockstep::tensor_core_sums", _reference, mutates_args=())


@_opaque_reference.register_fake
def _empty_sums(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return a.new_empty(*a.shape[:-1], b.shape[-2])


@_opaque_reference.register_vmap
def _vmapped_sums(info: Any, dims: Any, a: Tensor, b: Tensor, *others: Any) -> tuple[Tensor, int]:
    a, b = (
        each.expand(info.batch_size, *each.shape) if dim is None else each.movedim(dim, 0)
        for each, dim in zip((a, b), dims, strict=False)
    )
    return _opaque_reference(a, b, *others), 0
