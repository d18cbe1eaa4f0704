"""attention.cpp in place of torch's fused attention for a CPU, which gives its small matmuls to MKL one by one."""

import logging
import struct
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.core.matmul import prefers_onednn
from lockstep.core.torch_private import replacing_cpu_kernels
from lockstep.native.build import REFERENCE, library, requested

log = logging.getLogger(__name__)

_OPERATION = "_scaled_dot_product_flash_attention_for_cpu"
_FEWEST_QUERIES = 8  # the kernel takes them 16 at a time
_FEWEST_WEIGHTS = 2**10  # of one head, below which it gains little

Kernel = Callable[..., tuple[Tensor, ...]]


def fast_attention() -> AbstractContextManager[None]:
    """Within this, unmasked fp32 attention runs natively on the CPUs where MKL is slow. It holds for every thread."""
    kernels: dict[str, Kernel] = {_OPERATION: _forward, f"{_OPERATION}_backward": _backward}
    return replacing_cpu_kernels(kernels if prefers_onednn() and requested() not in ("avx2", REFERENCE) else {})


def _forward(
    fallback: Kernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> tuple[Tensor, ...]:
    """The results have the layouts of torch's, on which compiled code relies."""
    output = torch.empty_like(query)
    if dropout_p or not _takes(options, query, key, value, output):
        return fallback(query, key, value, dropout_p, is_causal, **options)
    log_sums = _by_token(query.shape[:3], query)
    _call([query, key, value, output, log_sums[..., None]], is_causal, options.get("scale"))
    return output, log_sums


def _backward(fallback: Kernel, gradient: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    query, key, value, output, log_sums, dropout_p, is_causal = arguments
    if dropout_p or not _takes(options, query, key, value, output, gradient):
        return fallback(gradient, *arguments, **options)
    gradients = [_by_token(each.shape, query) for each in (query, key, value)]
    _call([query, key, value, output, log_sums[..., None], gradient, *gradients], is_causal, options.get("scale"))
    return tuple(gradients)


def _takes(options: dict[str, Any], query: Tensor, key: Tensor, value: Tensor, *like_query: Tensor) -> bool:
    tensors = query, key, value, *like_query
    if options.get("attn_mask") is not None or not all(map(_has_dense_rows, tensors)):
        return False
    batch, heads, queries, features = query.shape
    keys = key.shape[2]
    has_every_head = key.shape == value.shape == (batch, heads, keys, features)
    fits = has_every_head and all(tensor.shape == query.shape for tensor in like_query)
    pays = queries >= _FEWEST_QUERIES and queries * keys >= _FEWEST_WEIGHTS
    return fits and pays and _library() is not None


@cache
def _library() -> Any:
    try:
        return library("avx512", "attention")
    except UserError as error:
        log.debug(f"Attention is torch's own: {error}.")
        return None


def _has_dense_rows(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and tensor.ndim == 4 and tensor.stride(-1) == 1 and tensor.numel() > 0


def _by_token(shape: torch.Size, like: Tensor) -> Tensor:
    batch, heads, tokens, *features = shape
    return like.new_empty(batch, tokens, heads, *features).transpose(1, 2)


def _call(tensors: list[Tensor], is_causal: bool, scale: float | None) -> None:
    batch, heads, queries, features = tensors[0].shape
    scale = features**-0.5 if scale is None else scale
    sizes = struct.pack("6qd", batch, heads, queries, tensors[1].shape[2], features, is_causal, scale)
    described = b"".join(struct.pack("P6q", each.data_ptr(), *each.shape[1:], *each.stride()[:3]) for each in tensors)
    if _library().attention(sizes, described, len(tensors) > 5, torch.get_num_threads()):
        raise torch.OutOfMemoryError(f"There is no memory for attention over keys shaped {list(tensors[1].shape)}.")
