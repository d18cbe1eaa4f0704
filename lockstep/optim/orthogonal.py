"""Muon's direction: a matrix with all its singular values brought close to 1."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# What multiplies the learning rate of a matrix with these rows and columns, by torch's name for the choice.
RATE_ADJUSTMENTS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}
_ITERATIONS = 5
_A, _B, _C = 3.4445, -4.7750, 2.0315
_SMALLEST_NORM = 1e-7


def muon_direction(update: Tensor, adjust_lr_fn: str, bf16: bool | None, flatten: bool = True) -> Tensor:
    """The orthogonalised `update`, times the adjustment of the rate.

    It is flattened after its first axis into one matrix or, without `flatten`, that axis runs over matrices.
    """
    directions = muon_directions([update] if flatten else update.unbind(), adjust_lr_fn, bf16)
    return directions[0] if flatten else torch.stack(directions)


def muon_directions(updates: Sequence[Tensor], adjust_lr_fn: str, bf16: bool | None) -> list[Tensor]:
    """`muon_direction` of updates that have the same `sides`, in batched matmuls."""
    wide = [_wide(update, bf16) for update in updates]
    orthogonal = [_newton_schulz(wide[0])] if len(wide) == 1 else _newton_schulz(torch.stack(wide)).unbind()
    return [_as_direction(*pair, adjust_lr_fn) for pair in zip(orthogonal, updates, strict=True)]


def sides(update: Tensor) -> tuple[int, int]:
    """The shorter and the longer side of the matrix that `update` counts as."""
    rows = len(update)
    columns = update.numel() // rows
    return min(rows, columns), max(rows, columns)


def _wide(update: Tensor, bf16: bool | None) -> Tensor:
    if bf16 is None:  # elsewhere bfloat16 is emulated, and many times slower than fp32
        bf16 = update.is_cuda and torch.cuda.get_device_capability(update.device) >= (8, 0)
    dtype = torch.bfloat16 if bf16 else torch.promote_types(update.dtype, torch.float32)
    matrix = update.flatten(1).to(dtype)
    return matrix.mT if len(matrix) > matrix.shape[1] else matrix


def _as_direction(wide: Tensor, update: Tensor, adjust_lr_fn: str) -> Tensor:
    matrix = wide if len(wide) == len(update) else wide.mT
    return matrix.to(update.dtype).reshape(update.shape) * RATE_ADJUSTMENTS[adjust_lr_fn](*matrix.shape)


def _newton_schulz(wide: Tensor) -> Tensor:
    """From X with norm 1, repeat X = a X + (b G + c G G) X, where G = X X^T. X is a matrix or a batch of them."""
    addmm = torch.addmm if wide.ndim == 2 else torch.baddbmm
    x = wide / wide.norm(dim=(-2, -1), keepdim=True).clamp(min=_SMALLEST_NORM)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = addmm(x, addmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x
