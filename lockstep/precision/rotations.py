"""Hadamard transforms of a matrix's last axis. They spread an outlier over its neighbours, and change no product."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.precision import stochastic
from lockstep.precision.opaque import opaque

_SIGNS = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)  # TransformerEngine's
_HADAMARD = torch.tensor(
    [[sign * (-1) ** (row & column).bit_count() / 4 for column in range(16)] for row, sign in enumerate(_SIGNS)],
    dtype=torch.float32,
    device="cpu",
)


def hadamard(matrix: Tensor) -> Tensor:
    """Rotate each run of 16 values, always alike."""
    if matrix.shape[-1] % 16:
        matrix = F.pad(matrix, (0, -matrix.shape[-1] % 16))
    runs = matrix.reshape(-1, 16)  # one matmul, where a transposed operand would take one for each of its rows
    return (runs @ _HADAMARD.to(matrix.device, non_blocking=True)).reshape(matrix.shape)


@dataclass(frozen=True)
class RandomHadamard:
    """A `Cast`'s transform: a Hadamard rotation with other random signs in every step and layer.

    Args:
        size: How many values are rotated together. It is a power of two, and the axis is padded to a multiple of it.

    Example:
        >>> from lockstep.precision import Cast, Format
        >>> rotated = Cast(Format(0, 3), block=(1, 32), scale="absmax", transform=RandomHadamard(32))
    """

    size: int = 128

    def __post_init__(self) -> None:
        if not isinstance(self.size, int) or self.size < 2 or self.size.bit_count() != 1:
            raise UserError(f"The size of a RandomHadamard is a power of two, such as 128, not {self.size!r}.")


def random_hadamard(matrix: Tensor, size: int, key: Tensor) -> Tensor:
    """By butterflies, which round as the native kernel's do."""
    runs = F.pad(matrix, (0, -matrix.shape[-1] % size)).unflatten(-1, (-1, size))
    runs = runs * (stochastic.signs(key, size) * size**-0.5)
    return _opaque_butterflies(runs).flatten(-2)


def _butterflies(runs: Tensor) -> Tensor:
    for _ in range(runs.shape[-1].bit_length() - 1):
        even, odd = runs[..., 0::2], runs[..., 1::2]
        runs = torch.cat([even + odd, even - odd], -1)
    return runs


_opaque_butterflies = opaque("butterflies", _butterflies)
