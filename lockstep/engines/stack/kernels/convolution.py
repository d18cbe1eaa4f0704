"""The members' convolutions, channels last: as one grouped convolution or, if they are large, one by one.

vmap makes a grouped one with the channels first, for which oneDNN reorders every tensor, and after which pooling and
BatchNorm take their slow paths.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.engines.stack.kernels.rules import Backward, InDims, by_member, channels_last, members_first, side_by_side

Sizes = int | Sequence[int]

_FEWEST_OUTPUTS = 2**16  # of one member's batch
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
    if not (paddings and is_batch and _outputs(input, weight, strides) >= _FEWEST_OUTPUTS):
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


class _Convolution(torch.autograd.Function):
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


class _ConvolutionBackward(Backward):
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
