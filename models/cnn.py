"""A convolutional network that learns in few epochs, after Keller Jordan's airbench (arXiv 2404.00498)."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep.models.layers import ACTIVATIONS


def _dct(size: int) -> Tensor:
    """The orthonormal basis of the discrete cosine transform, with a row for each frequency."""
    index = torch.arange(size)
    return F.normalize((index[:, None] * (index + 0.5) * (math.pi / size)).cos())


class Whitening(nn.Module):
    """Turns each 2x2 patch into features that are nearly uncorrelated and of one size, each with both signs.

    airbench takes the eigenvectors of the training images' patches. In natural images those are close to the cosine
    basis over colours, rows and columns. So here that basis is fixed, and only its scales are measured, by BatchNorm.
    """

    basis: Tensor

    def __init__(self, input_shape: Sequence[int], stride: int) -> None:
        super().__init__()
        colours, *sides = input_shape
        self.stride = stride
        self.padding = [side % 2 for side in sides]  # so that the patches reach the last pixel of an odd side
        self.register_buffer("basis", _dct(colours).kron(_dct(2)).kron(_dct(2)).view(-1, colours, 2, 2))
        self.norm = nn.BatchNorm2d(4 * colours, eps=1e-4, affine=False)

    def forward(self, images: Tensor) -> Tensor:
        x = self.norm(F.conv2d(images, self.basis, stride=self.stride, padding=self.padding))
        return torch.cat([x, -x], 1)


class Stage(nn.Module):
    """Two convolutions, between which the image is halved. Each starts by passing its input's channels on."""

    def __init__(self, inputs: int, outputs: int, activation: str) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(outputs)
        self.act = ACTIVATIONS[activation]()
        nn.init.dirac_(self.conv1.weight[:inputs])
        nn.init.dirac_(self.conv2.weight)

    def forward(self, x: Tensor) -> Tensor:
        x = self.act(self.norm1(F.max_pool2d(self.conv1(x), 2, ceil_mode=True)))
        return self.act(self.norm2(self.conv2(x)))


class CNN(nn.Module):
    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        channels: Sequence[int] = (32, 64, 128),
        stride: int = 2,
        activation: str = "silu",
        average_flips: bool = False,
        average_shifts: bool = False,
    ) -> None:
        super().__init__()
        self.average_flips = average_flips
        self.average_shifts = average_shifts
        self.whitening = Whitening(input_shape, stride)
        self.act = ACTIVATIONS[activation]()
        widths = [8 * input_shape[0], *channels]
        self.stages = nn.Sequential(*(Stage(widths[i], widths[i + 1], activation) for i in range(len(channels))))
        self.head = nn.Linear(channels[-1], num_classes)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        if self.training:
            return self._logits(images)
        views = [images]
        if self.average_shifts:
            padded = F.pad(images, [1] * 4, mode="replicate")
            views += [padded[..., :-2, :-2], padded[..., 2:, 2:]]
        if self.average_flips:
            views += [view.flip(-1) for view in views]
        return torch.stack([self._logits(view) for view in views]).mean(0)

    def _logits(self, images: Tensor) -> Tensor:
        features = self.stages(self.act(self.whitening(images))).amax((2, 3))
        # Scaled down, so that the head can learn at the high rate that BatchNorm's biases want.
        return self.head(features * features.shape[1] ** -0.5)
