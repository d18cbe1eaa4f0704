"""Attention's own two matmuls, quantised: the queries with the keys, and the probabilities with the values.

Going forward no block of keys or values spans two tokens, so that rounding lets no token see a later one.
"""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.core.autocast import autocast_dtype
from lockstep.core.errors import UserError
from lockstep.core.torch_private import written_out
from lockstep.precision.arithmetic import Arithmetic, Scaling
from lockstep.precision.casts import TENSOR, Cast
from lockstep.precision.layer import QuantizedLayer
from lockstep.precision.layer_names import QK
from lockstep.precision.recipes import INPUT, WEIGHT
from lockstep.precision.storage import Stored, unpack


def arithmetic_for(product: str, linear: Arithmetic) -> Arithmetic:
    """Keys and values stand where a layer has its weight. They are activations, and so are cast as its input is."""
    recipe = linear.recipe
    if isinstance(recipe.forward, tuple):
        cast = recipe.forward[0] if product == QK else replace(recipe.forward[0], transform=None)  # along the tokens
        recipe = replace(recipe, forward=(cast, cast))
    if isinstance(recipe.input_gradient, tuple):
        gradient, weight = recipe.input_gradient
        weight = replace(weight, block=gradient.block) if weight.rounds and gradient.rounds else weight
        recipe = replace(recipe, input_gradient=(gradient, weight))
    if linear.adder and product != QK and isinstance(recipe.forward, tuple) and recipe.forward[0].block != TENSOR:
        raise UserError(
            "A GPU's accumulator has no rule for attention whose values have a scale for each token. "
            "Use fp8 or fp8_current, or drop the accumulator or attention."
        )
    return (Arithmetic if product == QK else _WithValues)(recipe, "emulated", kernel=linear.kernel, adder=linear.adder)


@dataclass(frozen=True)
class _WithValues(Arithmetic):
    """This matmul sums over the tokens. The values are therefore rounded along their other axis, token by token."""

    def forward(self, x: Tensor, w: Stored, scaling: Scaling) -> Tensor:
        casts = self.recipe.forward
        if not isinstance(casts, tuple) or casts[0].block == TENSOR:
            return super().forward(x, w, scaling)
        with torch.autocast(x.device.type, enabled=False):
            probabilities = self._rounded(x, INPUT, casts[0], False, scaling)
            return probabilities @ self._rounded(w, WEIGHT, casts[1], False, scaling).mT

    def _rounded(self, operand: Stored, role: int, cast: Cast, transposed: bool, scaling: Scaling) -> Tensor:
        if role == WEIGHT and not transposed:
            return super()._rounded(unpack(operand).mT, role, cast, False, scaling).mT
        return super()._rounded(operand, role, cast, transposed, scaling)


def attend(
    products: tuple[QuantizedLayer | None, ...],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`F.scaled_dot_product_attention`. The scores and the softmax are fp32, as they are in a fused kernel."""
    dtype = autocast_dtype(query.device) or query.dtype
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    with torch.autocast(query.device.type, enabled=False):
        scores = _product(products[0], query.float(), key.float())
        scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
        if is_causal:
            scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
        if attn_mask is None:
            probabilities = scores.softmax(-1)
        else:
            attn_mask = written_out(attn_mask, scores.device)
            scores = scores.where(attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
            is_blind = scores.isneginf().all(-1, keepdim=True)  # such a query gets zeros, as it does from torch
            probabilities = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
        return _product(products[1], F.dropout(probabilities, dropout_p), value.float().mT).to(dtype)


def _product(layer: QuantizedLayer | None, left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.mT`."""
    if layer is None:
        return left @ right.mT
    heads = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (each.expand(*heads, -1, -1).reshape(-1, *each.shape[-2:]) for each in (left, right))
    return layer.matmul(left, right).reshape(*heads, left.shape[1], right.shape[1])
