"""One cast: a format, a block shape, a scale rule and a rounding, after an optional transform.

An operand is a matrix whose last axis is the inner dimension of its matmul. A grouped convolution has a stack of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.precision import stochastic
from lockstep.precision.formats import FP32_MAX, Format, round_to
from lockstep.precision.scales import SCALE_RULES

Block = tuple[int | None, int | None]
TENSOR: Block = (None, None)
ROW: Block = (1, None)
DELAYED = "delayed"  # the one scale rule with a state, which `History` keeps
NO_HISTORY = 0.0  # the delayed scale of a tensor that no step has seen, which is scaled by its own amax


@dataclass(frozen=True)
class Cast:
    """How one operand of one matmul is quantised.

    Args:
        format: What the scaled values are rounded to.
        block: The rows, and the values along the matmul's inner dimension, that share a scale. None is a whole axis.
        scale: "exact", "power_of_two", "mx_ceil", "mx_floor", "two_level" or, with one scale a tensor, "delayed".
        stochastic: Whether to round stochastically, and not to the nearest even value.
        transform: An orthogonal map of the last axis, applied first. Both operands of a matmul need the same.

    Example:
        >>> mxfp6 = Cast(Format(exponent_bits=3, mantissa_bits=2), block=(1, 32), scale="mx_ceil")
    """

    format: Format
    block: Block = TENSOR
    scale: str = "exact"
    stochastic: bool = False
    transform: Callable[[Tensor], Tensor] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.format, Format):
            raise UserError(f"A Cast needs a Format, such as Format(4, 3), not {self.format!r}.")
        is_pair = isinstance(self.block, tuple) and len(self.block) == 2
        if not is_pair or not all(size is None or (isinstance(size, int) and size > 0) for size in self.block):
            raise UserError(f"block is a pair of sizes or None, such as (1, 32), not {self.block!r}.")
        if self.scale != DELAYED and self.scale not in SCALE_RULES:
            raise UserError(f"There is no scale rule {self.scale!r}. Use one of {', '.join([*SCALE_RULES, DELAYED])}.")
        if self.scale == DELAYED and (self.block != TENSOR or self.transform):
            raise UserError("Delayed scaling has one scale for an untransformed tensor. Drop block and transform.")


class QuantizedOperand(NamedTuple):
    """Stands for `values * inverse_scale`. Both are fp32, and the values lie on the format's grid."""

    values: Tensor  # as `blocked` gives them
    inverse_scale: Tensor  # one number, or [..., row blocks, 1, inner blocks, 1]
    rows: int  # without the padding
    inner: int

    def unblocked(self, blocks: Tensor) -> Tensor:
        if not self.inverse_scale.ndim:
            return blocks
        return blocks.flatten(-2).flatten(-3, -2)[..., : self.rows, : self.inner]

    def dequantized(self) -> Tensor:
        return self.unblocked(self.values * self.inverse_scale)

    def transposed(self) -> "QuantizedOperand":
        """Of an operand with one scale."""
        return QuantizedOperand(self.values.mT, self.inverse_scale, self.inner, self.rows)


def transformed(operand: Tensor, cast: Cast) -> Tensor:
    return cast.transform(operand.float()) if cast.transform else operand.float()


def blocked(matrix: Tensor, block: Block) -> Tensor:
    """[..., row blocks, block height, inner blocks, block width], padded with zeros; with one scale, as it is."""
    if block == TENSOR:
        return matrix
    rows, inner = matrix.shape[-2:]
    height, width = block[0] or rows, block[1] or inner
    if rows % height or inner % width:
        matrix = F.pad(matrix, (0, -inner % width, 0, -rows % height))
    return matrix.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))


def tensor_amax(matrix: Tensor) -> Tensor:
    """Casts and readings share this, so that a compiler computes it once, in the forward pass.

    It goes row by row there, and so joins the loop that makes the rows.
    """
    sizes = matrix.detach().abs()
    return sizes.amax(-1).amax() if torch.compiler.is_compiling() else sizes.amax()


def quantize_operand(
    operand: Tensor, cast: Cast, delayed_scale: Tensor | None = None, key: Tensor | None = None, number: int = 0
) -> QuantizedOperand:
    """`key` and the operand's `number` among those of its layer choose the noise of stochastic rounding."""
    matrix = transformed(operand, cast)
    blocks = blocked(matrix, cast.block)
    amax = tensor_amax(blocks) if cast.block == TENSOR else blocks.detach().abs().amax((-3, -1), keepdim=True)
    if cast.scale == DELAYED:
        assert delayed_scale is not None
        scale = torch.where(delayed_scale == NO_HISTORY, SCALE_RULES["exact"](amax, cast.format)[0], delayed_scale)
        inverse_scale = 1 / scale
    else:
        scale, inverse_scale = SCALE_RULES[cast.scale](amax, cast.format)
    noise = None
    if cast.stochastic:
        assert key is not None
        noise = blocked(stochastic.noise(key, number, *matrix.shape[-2:]), cast.block)
    values = round_to(cast.format, blocks * scale, noise)
    # Rounding saturates, which would hide a real overflow from the loss scaler. The inverse scale carries it.
    return QuantizedOperand(values, torch.where(amax <= FP32_MAX, inverse_scale, torch.nan), *matrix.shape[-2:])


_SIGNS = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)  # TransformerEngine's
_HADAMARD = torch.tensor(
    [[sign * (-1) ** (row & column).bit_count() / 4 for column in range(16)] for row, sign in enumerate(_SIGNS)],
    dtype=torch.float32,
    device="cpu",
)


def hadamard(matrix: Tensor) -> Tensor:
    """Rotate each run of 16 values, which spreads an outlier over its block."""
    if matrix.shape[-1] % 16:
        matrix = F.pad(matrix, (0, -matrix.shape[-1] % 16))
    runs = matrix.reshape(-1, 16)  # one matmul, where a transposed operand would take one for each of its rows
    return (runs @ _HADAMARD.to(matrix.device, non_blocking=True)).reshape(matrix.shape)
