"""A multilayer perceptron."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor, nn

from lockstep.models.layers import ACTIVATIONS


class MLP(nn.Module):
    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        hidden: Sequence[int] = (32,),
        activation: str = "relu",
        batch_norm: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.hidden = nn.ModuleList()
        features = math.prod(input_shape)
        for width in hidden:
            layer = nn.Sequential()
            layer.add_module("linear", nn.Linear(features, width, bias=not batch_norm))
            if batch_norm:
                layer.add_module("norm", nn.BatchNorm1d(width))
            layer.add_module("activation", ACTIVATIONS[activation]())
            if dropout:
                layer.add_module("dropout", nn.Dropout(dropout))
            self.hidden.append(layer)
            features = width
        self.head = nn.Linear(features, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        for stage in self.hidden:
            x = stage(x)
        return self.head(x)
