"""Attention with the members folded into the batch of torch's fused kernel.

vmap has no rule for that kernel, and the math kernel in its place keeps all attention weights for the backward pass.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.engines.stack.vmapping import InDims, Kernel, members_first

_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
_FEWEST_KEYS = 64  # below which the math kernel is as fast
_FEWEST_WEIGHTS = 2**17  # of one member's batch
_VECTOR = 16  # fp32 values


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`F.scaled_dot_product_attention`, which gets what the fused kernel cannot take, as it does for one model."""
    mask = attn_mask
    if mask is None and not (dropout_p or is_causal or enable_gqa) and _has_short_rows(query, key):
        return _over_short_rows(query, key, value, scale)
    if dropout_p or not (_fits(query, key, value, enable_gqa) and _mask_fits(mask, query, is_causal)):
        return F.scaled_dot_product_attention(
            query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if (sharing := query.shape[1] // key.shape[1]) > 1:
        key, value = (tensor.repeat_interleave(sharing, 1) for tensor in (key, value))
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, -math.inf).to(query.dtype)
        mask = mask.expand(len(query), mask.shape[-3] if mask.ndim > 2 else 1, query.shape[2], key.shape[2])
    return _Attention.apply(query, key, value, mask, is_causal, scale)[0]


def _has_short_rows(query: Tensor, key: Tensor) -> bool:
    """In 16 bits the math kernel must stay, because it computes in fp32."""
    return query.ndim == key.ndim == 4 and query.itemsize >= 4 and key.shape[2] < _VECTOR <= len(query)


def _over_short_rows(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """torch's softmax takes its vectors along the last axis. The keys would not fill one, so the batch goes there."""
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    weights = scores.permute(2, 3, 0, 1).softmax(1).permute(2, 3, 0, 1)
    return weights.contiguous() @ value


def _fits(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> bool:
    if not (query.ndim == key.ndim == 4 and key.shape == value.shape and query.dtype == key.dtype == value.dtype):
        return False
    batch, heads, queries, features = query.shape
    if key.shape[2] < _FEWEST_KEYS or batch * heads * queries * key.shape[2] < _FEWEST_WEIGHTS:
        return False
    heads_fit = heads % key.shape[1] == 0 if grouped else heads == key.shape[1]
    return heads_fit and (key.shape[0], key.shape[3]) == (batch, features)


def _mask_fits(mask: Tensor | None, query: Tensor, is_causal: bool) -> bool:
    """The kernel gives a mask no gradient."""
    return mask is None or (mask.dtype in (torch.bool, query.dtype) and not (is_causal or mask.requires_grad))


class _Folded(Kernel):
    """For an operation whose tensors all have the batch axis first."""

    @classmethod
    def vmap(cls, info: Any, in_dims: InDims, *arguments: Any) -> Any:
        members = info.batch_size
        each = members_first(members, in_dims, *arguments)
        results = cls.apply(*(value.flatten(0, 1) if isinstance(value, Tensor) else value for value in each))
        return tuple(result.unflatten(0, (members, -1)) for result in results), 0


def _dense_rows(*tensors: Tensor) -> list[Tensor]:
    """The kernel takes for granted that the last axis has a stride of 1."""
    return [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in tensors]


class _Attention(_Folded):
    @staticmethod
    def forward(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: Any) -> Any:
        return _FORWARD(*_dense_rows(query, key, value), 0.0, causal, attn_mask=mask, scale=scale)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output, *inputs[:4])
        ctx.options = inputs[4:]
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return *_AttentionBackward.apply(grads[0], *ctx.saved_tensors, *ctx.options), None, None, None


class _AttentionBackward(_Folded):
    @staticmethod
    def forward(grad: Tensor, output: Tensor, log_sums: Tensor, *inputs: Any) -> Any:
        query, key, value, mask, causal, scale = inputs
        tensors = _dense_rows(grad, query, key, value, output)
        return _BACKWARD(*tensors, log_sums, 0.0, causal, attn_mask=mask, scale=scale)
