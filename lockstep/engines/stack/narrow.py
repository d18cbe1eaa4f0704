"""The fast path for stacks of small MLPs on a CPU.

A 2x32 matmul is too small for BLAS. With the member axis last in memory and each matmul written as a broadcast
and a sum, the compiler gives every SIMD lane a member of its own, and fuses whole layers.
"""

import torch
from torch import Tensor
from torch.fx import GraphModule

from lockstep.precision.policy import Precision

_LARGEST_LINEAR = 512  # in weights
_FEW = 8  # a sum of fewer terms is no loop to the compiler
# A layer with few inputs is quicker to compute again wherever it is needed than to write to memory and read back.
COMPILER_OPTIONS = {"realize_reads_threshold": 12}


def is_narrow(largest_linear: int | None, precision: Precision, device: torch.device) -> bool:
    small = largest_linear is not None and largest_linear <= _LARGEST_LINEAR
    return small and device.type == "cpu" and not precision.recipe and not precision.half


def members_last(tensor: Tensor) -> Tensor:
    """The same tensor, with its first axis innermost in memory."""
    return tensor.movedim(0, -1).contiguous().movedim(-1, 0)


def keep_members_last(module: GraphModule) -> None:
    """Rewrite a vmapped graph's matmuls and reductions, whose results would otherwise be laid out member first."""
    for node in module.graph.nodes:
        node.target = _REWRITES.get(node.target, node.target)
    module.recompile()


def _bmm(a: Tensor, b: Tensor) -> Tensor:
    """A few long sums are written one by one. The compiler then takes them in one loop, which reads each value once."""
    a = a.movedim(0, -1)
    b = b.movedim(0, -1)
    rows = len(a)
    inner = len(b)
    columns = b.shape[1]
    if inner < _FEW or not 0 < min(rows, columns) < _FEW:
        product = (a[:, :, None] * b).sum(1)
    elif columns <= rows:
        product = torch.stack([(a * column).sum(1) for column in b.unbind(1)], 1)
    else:
        product = torch.stack([(row[:, None] * b).sum(0) for row in a.unbind()])
    return product.movedim(-1, 0)


def _sum(x: Tensor, dims: list[int] | None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    if not dims or any(dim % x.ndim == 0 for dim in dims):
        return x.sum(dims, keepdim, dtype=dtype)
    return x.movedim(0, -1).sum([dim % x.ndim - 1 for dim in dims], keepdim, dtype=dtype).movedim(-1, 0)


def _log_softmax(x: Tensor, dim: int, _widen: bool) -> Tensor:
    return x.movedim(0, -1).log_softmax(dim % x.ndim - 1).movedim(-1, 0)


def _log_softmax_backward(grad: Tensor, log_p: Tensor, dim: int, _dtype: torch.dtype) -> Tensor:
    return grad - log_p.exp() * _sum(grad, [dim], keepdim=True)


def _gather(x: Tensor, dim: int, index: Tensor, **options: bool) -> Tensor:
    """Cross-entropy picks each sample's class with this, which SIMD lanes do best with a mask."""
    if not _picks_one(x, dim, index):
        return _aten.gather(x, dim, index, **options)
    return _sum(x.where(_one_hot(x, dim, index), 0), [dim], keepdim=True)


def _scatter(x: Tensor, dim: int, index: Tensor, value: float) -> Tensor:
    if not _picks_one(x, dim, index):
        return _aten.scatter(x, dim, index, value)
    return x.masked_fill(_one_hot(x, dim, index), value)


def _picks_one(x: Tensor, dim: int, index: Tensor) -> bool:
    one_along_dim = [1 if axis == dim % x.ndim else size for axis, size in enumerate(x.shape)]
    return x.is_floating_point() and list(index.shape) == one_along_dim


def _one_hot(x: Tensor, dim: int, index: Tensor) -> Tensor:
    size = x.shape[dim]
    _aten._assert_async.msg(((index >= 0) & (index < size)).all(), f"an index or a label is outside 0 to {size - 1}")
    return index == torch.arange(size).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))


_aten = torch.ops.aten
_REWRITES = {
    _aten.bmm.default: _bmm,
    _aten.sum.dim_IntList: _sum,
    _aten.gather.default: _gather,
    _aten.scatter.value: _scatter,
    _aten._log_softmax.default: _log_softmax,
    _aten._log_softmax_backward_data.default: _log_softmax_backward,
}
