"""Max pooling with the channels last, and the members wherever the convolution before it has left them.

vmap would copy the members into the batch, with the channels first, where the kernel uses no SIMD.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.engines.stack.kernels.rules import Backward, InDims, by_member, channels_last, members_first, side_by_side

Sizes = int | Sequence[int]

_FEWEST_VALUES = 2**16  # of one member's batch


def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`F.max_pool2d`."""
    if return_indices or input.ndim != 4 or input.numel() < _FEWEST_VALUES:
        plain: Callable[..., Any] = F.max_pool2d  # whose overloads want a literal `return_indices`
        return plain(input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)
    window = (kernel_size, stride or kernel_size, padding, dilation)
    pairs = [[sizes, sizes] if isinstance(sizes, int) else list(sizes) for sizes in window]
    return _MaxPool.apply(input, (*pairs, ceil_mode))[0]


def _folded(function: Any, members: int, in_dims: InDims, arguments: tuple[Any, ...]) -> Any:
    """The vmap rule of both passes, which take the input first and the window last."""
    *tensors, window = members_first(members, in_dims, *arguments)
    if tensors[0].stride(0) < tensors[0].stride(1):
        return tuple(by_member(each, members) for each in function.forward(*map(side_by_side, tensors), window)), 0
    results = function.forward(*(channels_last(tensor.flatten(0, 1)) for tensor in tensors), window)
    return tuple(each.unflatten(0, (members, -1)) for each in results), 0


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(input: Tensor, window: tuple[Any, ...]) -> Any:
        return torch.ops.aten.max_pool2d_with_indices(input, *window)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(inputs[0], output[1])
        ctx.window = inputs[1]
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return *_MaxPoolBackward.apply(*ctx.saved_tensors, grads[0], ctx.window), None

    @staticmethod
    def vmap(info: Any, in_dims: InDims, *arguments: Any) -> Any:
        return _folded(_MaxPool, info.batch_size, in_dims, arguments)


class _MaxPoolBackward(Backward):
    @staticmethod
    def forward(input: Tensor, indices: Tensor, grad: Tensor, window: tuple[Any, ...]) -> tuple[Tensor]:
        return (torch.ops.aten.max_pool2d_with_indices_backward(grad, input, *window, indices),)

    @staticmethod
    def vmap(info: Any, in_dims: InDims, *arguments: Any) -> Any:
        return _folded(_MaxPoolBackward, info.batch_size, in_dims, arguments)
