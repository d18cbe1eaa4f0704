"""One matmul that computes its own loss: the smallest model that can be sharded."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Gemm(nn.Module):
    """With `shards`, W is cut into that many blocks of columns, stacked, and `forward` expects to be given one."""

    def __init__(self, input_shape: Sequence[int], columns: int = 56, shards: int | None = None) -> None:
        super().__init__()
        whole = torch.randn(input_shape[-1], columns) * input_shape[-1] ** -0.5
        self.W = nn.Parameter(torch.stack(whole.chunk(shards, dim=1)) if shards else whole)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y = x @ self.W
        return y, y.float().square().mean()
