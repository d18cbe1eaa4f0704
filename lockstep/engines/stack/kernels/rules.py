"""What the vmap rules share. Inside a rule, a tensor has its member axis where `in_dims` says, or has none."""

from typing import Any

import torch
from torch import Tensor

InDims = tuple[int | None, ...]


class Backward(torch.autograd.Function):
    """A backward pass is vmapped too, so it needs a rule of its own. It has no derivative."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass


def members_first(members: int, in_dims: InDims, *arguments: Any) -> list[Any]:
    """The arguments, with the member axis in front of each tensor."""

    def moved(argument: Any, axis: int | None) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        return argument.expand(members, *argument.shape) if axis is None else argument.movedim(axis, 0)

    return list(map(moved, arguments, in_dims))


def channels_last(images: Tensor) -> Tensor:
    """Unlike a memory format, this also sets the stride of a single channel, from which torch infers the layout."""
    return images.movedim(1, -1).contiguous().flatten().view(images.movedim(1, -1).shape).movedim(-1, 1)


def side_by_side(images: Tensor) -> Tensor:
    """[members, batch, channels, height, width] as [batch, members x channels, height, width], channels last."""
    return channels_last(images.permute(1, 3, 4, 0, 2).flatten(3).movedim(-1, 1))


def by_member(images: Tensor, members: int) -> Tensor:
    """The reverse, as a view."""
    return images.unflatten(1, (members, -1)).movedim(1, 0)
