"""All experts in one call of torch's grouped FP8 matmul, which an H100 has for row-wise scales.

It rounds as one row-wise layer for each expert does, and reads no group's size on the host.
"""

from typing import Any

import torch
from torch import Tensor

from lockstep.core import torch_private
from lockstep.core.errors import UserError
from lockstep.precision.casts import ROW, Cast
from lockstep.precision.formats import E4M3, FP32_MAX, round_to
from lockstep.precision.recipes import Recipe
from lockstep.precision.scales import AMAX_RULES

_ALIGNMENT = 16  # of every matmul's inner dimension
_RULES = {Recipe.of(Cast(E4M3, ROW, rule)): rule for rule in ("power_of_two", "exact")}


def scale_rule(recipe: Recipe) -> str | None:
    """None if the kernel cannot follow the recipe."""
    return _RULES.get(recipe)


def has_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9


def grouped_linear(x: Tensor, weights: Tensor, ends: Tensor, rule: str) -> Tensor:
    """From [rows, inner] and [experts, outer, inner], [rows, outer] in bf16."""
    if not has_kernel(x.device) or weights.shape[1] % _ALIGNMENT or weights.shape[2] % _ALIGNMENT:
        raise UserError(
            f"The grouped kernel needs compute capability 9.0 and sizes that {_ALIGNMENT} divides, and got "
            f"{list(weights.shape)} on {x.device}. Turn grouped_kernel off."
        )
    with torch_private.without_torch_functions(), torch.autocast(x.device.type, enabled=False):
        return _GroupedLinear.apply(x.bfloat16(), weights, ends.int(), rule)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, ends: Tensor, rule: str) -> Tensor:
        ctx.rule = rule
        ctx.save_for_backward(x, weights, ends)
        return _by_rows(x, weights, ends, rule)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, ends = ctx.saved_tensors
        dx = _by_rows(g, weights.mT, ends, ctx.rule) if ctx.needs_input_grad[0] else None
        dw = _over_rows(g, x, ends, ctx.rule).to(weights.dtype) if ctx.needs_input_grad[1] else None
        return dx, dw, None, None


def _by_rows(rows: Tensor, matrices: Tensor, ends: Tensor, rule: str) -> Tensor:
    """Each row times its expert's transpose. The kernel leaves the rows after the last group unwritten."""
    operands = []
    for each in (rows.float(), matrices.float()):
        scale, inverse = _scales(each.abs().amax(-1), rule)
        operands.append((_codes(each * scale[..., None]), inverse.contiguous()))
    (left, left_scale), (right, right_scale) = operands
    product = torch_private.scaled_grouped_mm(left, right.mT, left_scale, right_scale, ends, out_dtype=torch.bfloat16)
    return product.where(torch.arange(len(rows), device=rows.device)[:, None] < ends[-1], 0)


def _over_rows(g: Tensor, x: Tensor, ends: Tensor, rule: str) -> Tensor:
    """Each expert's `g.T @ x`. This sums over its rows, so zeros pad each group, an empty one too, to whole tiles."""
    rows = torch.arange(len(x), device=x.device)
    expert = torch.searchsorted(ends, rows.int(), right=True)
    padding = (_ALIGNMENT - ends.diff(prepend=ends.new_zeros(1)) % _ALIGNMENT).cumsum(0)
    places = rows + torch.cat([padding.new_zeros(1), padding])[expert]
    length = (-(-len(x) // _ALIGNMENT) + len(ends)) * _ALIGNMENT
    operands = []
    for each in (g.float(), x.float()):
        amax = each.new_zeros(len(ends) + 1, each.shape[1])
        scale, inverse = _scales(amax.scatter_reduce(0, expert[:, None].expand_as(each), each.abs(), "amax"), rule)
        padded = each.new_zeros(length, each.shape[1]).index_copy(0, places, each * scale[expert])
        operands.append((_codes(padded.T), inverse[:-1].flatten()))
    (left, left_scale), (right, right_scale) = operands
    padded_ends = (ends + padding).int()
    return torch_private.scaled_grouped_mm(
        left, right.T, left_scale, right_scale, padded_ends, out_dtype=torch.bfloat16
    )


def _scales(amax: Tensor, rule: str) -> tuple[Tensor, Tensor]:
    scale, inverse, _ = AMAX_RULES[rule](amax, E4M3)
    return scale, torch.where(amax <= FP32_MAX, inverse, torch.nan)


def _codes(scaled: Tensor) -> Tensor:
    return round_to(E4M3, scaled).to(torch.float8_e4m3fn).contiguous()
