"""LeNet, in the sizes of Caffe's MNIST example."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LeNet(nn.Module):
    def __init__(
        self, input_shape: Sequence[int], num_classes: int, channels: Sequence[int] = (20, 50), hidden: int = 500
    ) -> None:
        super().__init__()
        depth, *sides = input_shape
        padding = 0 if min(sides) >= 16 else 2  # a smaller image would not last through both stages
        for _ in range(2):
            sides = [(side + 2 * padding - 4) // 2 for side in sides]
        self.conv1 = nn.Conv2d(depth, channels[0], 5, padding=padding)
        self.conv2 = nn.Conv2d(channels[0], channels[1], 5, padding=padding)
        self.fc1 = nn.Linear(channels[1] * sides[0] * sides[1], hidden)
        self.fc2 = nn.Linear(hidden, num_classes)
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        # ReLU and max-pooling commute, and in this order ReLU has a quarter of the values to look at.
        x = F.max_pool2d(self.conv1(x), 2).relu()
        x = F.max_pool2d(self.conv2(x), 2).relu()
        return self.fc2(self.fc1(x.flatten(1)).relu())
