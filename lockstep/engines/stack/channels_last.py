"""Convolutions and max pooling for a stack on a CPU, with the channels last.

vmap makes one grouped convolution with the channels first, for which oneDNN reorders every tensor, and after which
pooling and BatchNorm use no SIMD. Here it has the channels last or, if it is large, is made member by member. Pooling
takes the members wherever the convolution before it has left them.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.engines.stack.vmapping import InDims, Kernel, members_first

Sizes = int | Sequence[int]

_FEWEST_VALUES = 2**16  # in one member's batch
_LOOP_FROM = 2**28  # multiplications of one member, which are then worth the copies that a loop takes


class _Geometry(NamedTuple):
    """In the order of aten's arguments."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    def of(self, members: int) -> "_Geometry":
        return self._replace(groups=self.groups * members)


def channels_last(images: Tensor) -> Tensor:
    """Unlike a memory format, this also sets the stride of a single channel, from which torch infers the layout."""
    return images.movedim(1, -1).contiguous().flatten().view(images.movedim(1, -1).shape).movedim(-1, 1)


def side_by_side(images: Tensor) -> Tensor:
    """[members, batch, channels, height, width] as [batch, members x channels, height, width], channels last."""
    return channels_last(images.permute(1, 3, 4, 0, 2).flatten(3).movedim(-1, 1))


def by_member(images: Tensor, members: int) -> Tensor:
    """The reverse, as a view."""
    return images.unflatten(1, (members, -1)).movedim(1, 0)


def convolution(
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`F.conv1d` or `F.conv2d`, by the number of `axes`."""
    strides = _pair(stride, axes, 1)
    dilations = _pair(dilation, axes, 1)
    paddings = _paddings(padding, axes, weight, strides, dilations)
    is_batch = input.ndim == weight.ndim == axes + 2
    if not (paddings and is_batch and _outputs(input, weight, strides) >= _FEWEST_VALUES):
        return (F.conv1d if axes == 1 else F.conv2d)(input, weight, bias, stride, padding, dilation, groups)
    geometry = _Geometry(strides, paddings, dilations, False, [0, 0], groups)
    if axes == 1:
        return _Convolution.apply(input.unsqueeze(2), weight.unsqueeze(2), bias, geometry).squeeze(2)
    return _Convolution.apply(input, weight, bias, geometry)


def _pair(sizes: Sizes, axes: int, neutral: int) -> list[int]:
    """For the height and the width. A sequence is an image of one row."""
    given = [sizes] if isinstance(sizes, int) else list(sizes)
    return [neutral] * (2 - axes) + (given * axes if len(given) == 1 else given)


def _paddings(
    padding: Sizes | str, axes: int, weight: Tensor, strides: list[int], dilations: list[int]
) -> list[int] | None:
    """None for a word that does not mean the same padding on both sides."""
    if not isinstance(padding, str):
        return _pair(padding, axes, 0)
    spans = [step * (size - 1) for step, size in zip(dilations, _pair(weight.shape[2:], axes, 1), strict=False)]
    if padding == "same" and strides == [1, 1] and not any(span % 2 for span in spans):
        return [span // 2 for span in spans]
    return [0, 0] if padding == "valid" else None


def _outputs(input: Tensor, weight: Tensor, strides: list[int]) -> int:
    """Roughly."""
    return len(input) * len(weight) * math.prod(input.shape[2:]) // math.prod(strides)


def _loops(inputs: Tensor, weights: Tensor, geometry: _Geometry) -> bool:
    return _outputs(inputs[0], weights[0], geometry.stride) * weights[0, 0].numel() >= _LOOP_FROM


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.stack`, which keeps the channels last."""
    return torch.stack([tensor.movedim(1, -1) for tensor in tensors]).movedim(-1, 2)


class _Convolution(Kernel):
    @staticmethod
    def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: _Geometry) -> Tensor:
        return torch.convolution(channels_last(input), channels_last(weight), bias, *geometry)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.geometry = inputs[3]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return *_ConvolutionBackward.apply(*grads, *ctx.saved_tensors, ctx.geometry, ctx.needs_input_grad[:3]), None

    @staticmethod
    def vmap(info: Any, in_dims: InDims, *arguments: Any) -> tuple[Tensor, int]:
        members = info.batch_size
        convolve = _Convolution.forward
        inputs, weights, biases, geometry = members_first(members, in_dims, *arguments)
        if _loops(inputs, weights, geometry):
            own = zip(inputs, weights, [None] * members if biases is None else biases, strict=True)
            return _stacked([convolve(input, weight, bias, geometry) for input, weight, bias in own]), 0
        bias = None if biases is None else biases.flatten()
        if in_dims[0] is None and geometry.groups == 1:  # as in evaluation, where all members see the same images
            return by_member(convolve(inputs[0], weights.flatten(0, 1), bias, geometry), members), 0
        return by_member(convolve(side_by_side(inputs), weights.flatten(0, 1), bias, geometry.of(members)), members), 0


class _ConvolutionBackward(Kernel):
    @staticmethod
    def forward(grad: Tensor, input: Tensor, weight: Tensor, geometry: _Geometry, wanted: Sequence[bool]) -> Any:
        """The gradients of the input, the weight and the bias, or None for each that is not `wanted`."""
        tensors = map(channels_last, (grad, input, weight))
        found = torch.ops.aten.convolution_backward(*tensors, [len(weight)], *geometry, wanted)
        return tuple(each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True))

    @staticmethod
    def vmap(info: Any, in_dims: InDims, *arguments: Any) -> Any:
        members = info.batch_size
        differentiate = _ConvolutionBackward.forward
        grads, inputs, weights, geometry, wanted = members_first(members, in_dims, *arguments)
        joins: list[Callable[[Any], Tensor]]
        if _loops(inputs, weights, geometry):
            rows = [differentiate(*own, geometry, wanted) for own in zip(grads, inputs, weights, strict=True)]
            found = list(zip(*rows, strict=True))
            joins = [_stacked, torch.stack, torch.stack]
        else:
            weight = weights.flatten(0, 1)
            found = differentiate(side_by_side(grads), side_by_side(inputs), weight, geometry.of(members), wanted)
            by_rows = partial(torch.unflatten, dim=0, sizes=(members, -1))
            joins = [partial(by_member, members=members), by_rows, by_rows]
        results = tuple(join(each) if want else None for join, each, want in zip(joins, found, wanted, strict=True))
        return results, tuple(0 if want else None for want in wanted)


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
    window = [_pair(sizes, 2, 1) for sizes in (kernel_size, stride or kernel_size, padding, dilation)]
    return _MaxPool.apply(input, (*window, ceil_mode))[0]


class _Pooling(Kernel):
    """Both passes take the input first and the window last."""

    @classmethod
    def vmap(cls, info: Any, in_dims: InDims, *arguments: Any) -> Any:
        members = info.batch_size
        *tensors, window = members_first(members, in_dims, *arguments)
        if tensors[0].stride(0) < tensors[0].stride(1):
            return tuple(by_member(each, members) for each in cls.forward(*map(side_by_side, tensors), window)), 0
        results = cls.forward(*(channels_last(tensor.flatten(0, 1)) for tensor in tensors), window)
        return tuple(each.unflatten(0, (members, -1)) for each in results), 0


class _MaxPool(_Pooling):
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


class _MaxPoolBackward(_Pooling):
    @staticmethod
    def forward(input: Tensor, indices: Tensor, grad: Tensor, window: tuple[Any, ...]) -> tuple[Tensor]:
        return (torch.ops.aten.max_pool2d_with_indices_backward(grad, input, *window, indices),)
