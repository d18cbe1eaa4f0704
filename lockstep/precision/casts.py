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
from lockstep.precision.formats import FP32, FP32_MAX, Format, divide, is_fp32, round_to
from lockstep.precision.rotations import RandomHadamard, random_hadamard
from lockstep.precision.scales import (
    AMAX_RULES,
    COMPARING,
    FOUR_OVER_SIX_MSE,
    MS_EDEN,
    Scales,
    by_own_rule,
    four_over_six,
    ms_eden,
)

Block = tuple[int | None, int | None]
TENSOR: Block = (None, None)
ROW: Block = (1, None)
DELAYED = "delayed"  # the one scale rule with a state, which `History` keeps
SCALE_RULES = (DELAYED, *AMAX_RULES, *COMPARING, MS_EDEN)  # in the order of cast.h
NO_HISTORY = 0.0  # the delayed scale of a tensor that no step has seen, which is scaled by its own amax


@dataclass(frozen=True)
class Cast:
    """How one operand of one matmul is quantised.

    Args:
        format: What the scaled values are rounded to.
        block: The rows, and the values along the matmul's inner dimension, that share a scale. None is a whole axis.
        scale: The name of a scale rule, or a function of the blocks and the format that returns what each block is
            multiplied by. It gets each block's values along the last axis, padded with zeros.
        stochastic: Whether to round stochastically, and not to the nearest even value.
        transform: An orthogonal map of the last axis, or a `RandomHadamard`, applied first. Both operands of a matmul
            need the same.
        from_forward: Whether a backward matmul starts from the input or weight as the forward matmul rounded it.
            Where a rule spares the forward matmul, it starts from the unrounded one.

    Example:
        >>> mxfp6 = Cast(Format(exponent_bits=3, mantissa_bits=2), block=(1, 32), scale="mx_ceil")
    """

    format: Format
    block: Block = TENSOR
    scale: str | Callable[[Tensor, Format], Tensor] = "exact"
    stochastic: bool = False
    transform: Callable[[Tensor], Tensor] | RandomHadamard | None = None
    from_forward: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.format, Format):
            raise UserError(f"A Cast needs a Format, such as Format(4, 3), not {self.format!r}.")
        is_pair = isinstance(self.block, tuple) and len(self.block) == 2
        if not is_pair or not all(size is None or (isinstance(size, int) and size > 0) for size in self.block):
            raise UserError(f"block is a pair of sizes or None, such as (1, 32), not {self.block!r}.")
        if not callable(self.scale) and self.scale not in SCALE_RULES:
            raise UserError(f"There is no scale rule {self.scale!r}. Use a function, or {', '.join(SCALE_RULES)}.")
        if self.scale == DELAYED and (self.block != TENSOR or self.transform):
            raise UserError("Delayed scaling has one scale for an untransformed tensor. Drop block and transform.")
        if not self.rounds and (self.block != TENSOR or self.scale != "exact" or self.stochastic):
            raise UserError("An unquantised operand has no blocks, scales or rounding. Give the Cast a smaller format.")
        if self.scale in (*COMPARING, MS_EDEN) and (self.stochastic or None in self.block):
            raise UserError(f"{self.scale} rounds small blocks to nearest. Use block=(1, 16) and stochastic=False.")
        run = self.transform.size if isinstance(self.transform, RandomHadamard) else 0
        if self.scale == MS_EDEN and (not run or self.block[0] != 1 or run % (self.block[1] or 1)):
            raise UserError("ms_eden needs blocks that divide a rotation: block=(1, 16), transform=RandomHadamard().")

    @property
    def rounds(self) -> bool:
        return not is_fp32(self.format)

    @property
    def is_random(self) -> bool:
        """Whether the cast draws random numbers, for its rounding or its rotation."""
        return self.stochastic or isinstance(self.transform, RandomHadamard)


UNQUANTIZED = Cast(FP32)


class QuantizedOperand(NamedTuple):
    """Stands for `values * inverse_scale`. Both are fp32, and the values lie on the format's grid."""

    values: Tensor  # as `blocked` gives them
    inverse_scale: Tensor  # one number, or [..., row blocks, 1, inner blocks, 1]
    rows: int  # without the padding
    inner: int
    unit: Tensor | None = None  # as in `Scales`

    def unblocked(self, blocks: Tensor) -> Tensor:
        if not self.inverse_scale.ndim:
            return blocks
        return blocks.flatten(-2).flatten(-3, -2)[..., : self.rows, : self.inner]

    def dequantized(self) -> Tensor:
        return self.unblocked(self.values * self.inverse_scale)

    def transposed(self) -> "QuantizedOperand":
        """Of an operand with one scale."""
        return QuantizedOperand(self.values.mT, self.inverse_scale, self.inner, self.rows, self.unit)


def transformed(operand: Tensor, cast: Cast, key: Tensor | None = None) -> Tensor:
    if isinstance(cast.transform, RandomHadamard):
        assert key is not None
        return random_hadamard(operand.float(), cast.transform.size, key)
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
    """In fp32. Casts and readings share this, so that a compiler computes it once.

    Compiled, it goes row by row, and so joins the loop that makes the rows. It widens only its result, or the
    compiler would store a copy of the matrix in fp32.
    """
    sizes = matrix.detach().abs()
    return (sizes.amax(-1) if torch.compiler.is_compiling() else sizes).amax().float()


def quantize_operand(
    operand: Tensor,
    cast: Cast,
    delayed_scale: Tensor | None = None,
    key: Tensor | None = None,
    number: int = 0,
    amax: Tensor | None = None,
) -> QuantizedOperand:
    """`key` and the operand's `number` among those of its layer choose the noise of stochastic rounding.

    `amax` is that of the blocks, if it is known.
    """
    matrix = transformed(operand, cast, key)
    blocks = blocked(matrix, cast.block)
    if amax is None and cast.block == TENSOR:
        amax = tensor_amax(matrix if cast.transform else operand)
    elif amax is None:
        amax = blocks.detach().abs().amax((-3, -1), keepdim=True)
    scale, inverse_scale, unit = _scales(blocks, amax, cast, delayed_scale, key, number)
    noise = None
    if cast.stochastic:
        assert key is not None
        noise = blocked(stochastic.noise(key, number, *matrix.shape[-2:]), cast.block)
    values = round_to(cast.format, blocks * scale, noise)
    # Rounding saturates, which would hide a real overflow from the loss scaler. The inverse scale carries it.
    inverse_scale = torch.where(amax <= FP32_MAX, inverse_scale, torch.nan)
    return QuantizedOperand(values, inverse_scale, matrix.shape[-2], matrix.shape[-1], unit)


def _scales(
    blocks: Tensor, amax: Tensor, cast: Cast, delayed_scale: Tensor | None, key: Tensor | None, number: int
) -> Scales:
    if not isinstance(cast.scale, str):
        return by_own_rule(cast.scale, blocks, amax, cast.format)
    if cast.scale == DELAYED:
        assert delayed_scale is not None
        scale = torch.where(delayed_scale == NO_HISTORY, AMAX_RULES["exact"](amax, cast.format).scale, delayed_scale)
        return Scales(scale, divide(1, scale))
    if cast.scale in COMPARING:
        return four_over_six(blocks, amax, cast.format, squared=cast.scale == FOUR_OVER_SIX_MSE)
    if cast.scale == MS_EDEN:
        assert key is not None
        assert isinstance(cast.transform, RandomHadamard)
        noise = stochastic.noise(key, number, amax.shape[-4], amax.shape[-2])
        return ms_eden(blocks, amax, cast.format, cast.transform.size, noise[:, None, :, None])
    return AMAX_RULES[cast.scale](amax, cast.format)
