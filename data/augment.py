"""Augmentation of whole batches, in which each sample's fate follows from its own keys."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from lockstep.core.containers import upload
from lockstep.core.randomness import Purpose, integers, uniform


@dataclass(frozen=True)
class Augmentation:
    crop: int = 0  # pad with this many black pixels, and crop back at random
    flip: Literal["alternating"] | bool = False  # left to right: at random, or in every second epoch (Jordan, 2024)
    mixup: float = 0.0  # alpha of the Beta distribution (Zhang et al., 2018)
    shrink: float = 1.0  # what multiplies the images' sides in the first epochs, which makes those cheaper
    shrunk_epochs: int = 0

    def __bool__(self) -> bool:
        return bool(self.crop or self.flip or self.mixup or self.shrunk_epochs)

    def move(self, images: Tensor, seeds: ArrayLike, epoch: int, slots: ArrayLike) -> Tensor:
        """Crop and flip `images` [members, samples, channels, height, width]; the keys broadcast to the first two."""
        if not (self.crop or self.flip):
            return images
        keys = seeds, epoch, slots
        channels, height, width = images.shape[2:]
        top, left = (integers(2 * self.crop + 1, Purpose.CROP, axis, *keys).reshape(-1, 1) for axis in range(2))
        rows, columns = top + np.arange(height), left + np.arange(width)
        if self.flip:
            columns = np.where(self._flipped(*keys).reshape(-1, 1), columns[:, ::-1], columns)
        row_index, column_index = (upload(torch.from_numpy(index), images.device) for index in (rows, columns))
        pixels = (row_index[:, :, None] * (width + 2 * self.crop) + column_index[:, None, :]).flatten(1)
        padded = F.pad(images.flatten(0, 1), [self.crop] * 4).flatten(2)
        return padded.gather(2, pixels[:, None].expand(-1, channels, -1)).view(images.shape)

    def resize(self, images: Tensor, epoch: int) -> Tensor:
        """Give `images` [members, samples, channels, height, width] the size that they have in this epoch."""
        if epoch >= self.shrunk_epochs:
            return images
        sides = [max(1, round(side * self.shrink)) for side in images.shape[3:]]
        pixels = images.flatten(0, 1)
        if pixels.dtype != torch.uint8 or not pixels.is_cpu:  # only a CPU resizes bytes, and it does that fastest
            pixels = pixels.float()
        small = F.interpolate(pixels, sides, mode="bilinear", antialias=True)
        if small.is_floating_point() and not images.is_floating_point():
            small = small.round()
        return small.to(images.dtype).unflatten(0, images.shape[:2])

    def _flipped(self, seeds: ArrayLike, epoch: int, slots: ArrayLike) -> NDArray[np.int64]:
        if self.flip == "alternating":
            return (integers(2, Purpose.FLIP, seeds, 0, slots) + epoch) % 2
        return integers(2, Purpose.FLIP, seeds, epoch, slots)

    def partner_shares(self, *keys: ArrayLike) -> Tensor:
        """How much of its mixup partner each sample takes."""
        from scipy.special import betaincinv

        return torch.from_numpy(betaincinv(self.mixup, self.mixup, uniform(Purpose.MIXUP, *keys))).float()
