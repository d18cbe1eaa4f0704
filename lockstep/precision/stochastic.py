"""The noise of stochastic rounding and random rotations, as a function of position and not of a generator.

So a member of a stack rounds as it would alone, a recomputed block as it did the first time, and a compiled step as an
eager one. A key is an int64 tensor of one element, to which each coordinate adds a multiple of its own odd number.
"""

import torch
from torch import Tensor

from lockstep.core.randomness import Purpose, integers
from lockstep.core.world import World

_STEP, _PART, _LAYER, _OPERAND, _ELEMENT = 0x2545F491, 0x4F1BBCDD, 0x6C8E9CF5, 0x1B873593, 0x61C88647
_SIGNS = 6  # in place of an operand's number, of which a layer has six
_WORD = 2**32 - 1
_LEVELS = 2**16  # of the noise: few enough that fp32 adds it exactly to a value that needs no rounding


def rounding_seed(seed: int, device: torch.device, replica: int = 0) -> Tensor:
    return torch.tensor(int(integers(_WORD, seed, Purpose.ROUNDING, replica)[0]), device=device)


def pass_key(seed: Tensor, steps_taken: Tensor | int, micro_batch: int, world: World) -> Tensor:
    return seed + (steps_taken * _STEP + (micro_batch * world.size + world.rank) * _PART)


def layer_key(key: Tensor, layer: int | Tensor) -> Tensor:
    return key + layer * _LAYER


def noise(key: Tensor, operand: int, rows: int, columns: int) -> Tensor:
    """[rows, columns], uniform between -0.5 and 0.5.

    Only a number for each row and for each column is hashed. The fractional parts of their sums are independent along
    every row, along every column and in any pair, which is all that the mean and the variance of a matmul depend on.
    """
    draws = _draws(key, operand, rows + columns)
    return (draws[:rows, None] + draws[rows:]).frac() + (0.5 / _LEVELS - 0.5)


def signs(key: Tensor, count: int) -> Tensor:
    """[count], each 1 or -1. All operands of a layer get the same."""
    return 1 - 2 * (2 * _draws(key, _SIGNS, count)).floor()


def _draws(key: Tensor, operand: int, count: int) -> Tensor:
    """[count], uniform between 0 and 1."""
    # The mask changes nothing, but without it the compiler takes the product for an index, which on a GPU has 32 bits.
    positions = (torch.arange(count, device=key.device) & _WORD) * _ELEMENT
    return (_hash(_hash(key + operand * _OPERAND) + positions) >> 16).float() / _LEVELS


def _hash(values: Tensor) -> Tensor:
    """32 bits from 32, by xorshifts and by factors that are too small to overflow int64."""
    values = values & _WORD
    values = ((values ^ (values >> 16)) * 0x21F0AAAD) & _WORD
    values = ((values ^ (values >> 15)) * 0x735A2D97) & _WORD
    return values ^ (values >> 15)
