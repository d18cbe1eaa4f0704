"""Muon's direction: a matrix with all its singular values brought close to 1."""

import math
from collections.abc import Callable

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


def muon_direction(update: Tensor, adjust_lr_fn: str, bf16: bool | None) -> Tensor:
    """The orthogonalised `update`, flattened after its first axis, times the adjustment of the rate."""
    if bf16 is None:  # elsewhere bfloat16 is emulated, and many times slower than fp32
        bf16 = update.is_cuda and torch.cuda.get_device_capability(update.device) >= (8, 0)
    dtype = torch.bfloat16 if bf16 else torch.promote_types(update.dtype, torch.float32)
    matrix = update.flatten(1).to(dtype)
    rows, columns = matrix.shape
    orthogonal = _newton_schulz(matrix.mT).mT if rows > columns else _newton_schulz(matrix)
    return orthogonal.to(update.dtype).reshape(update.shape) * RATE_ADJUSTMENTS[adjust_lr_fn](rows, columns)


def _newton_schulz(wide: Tensor) -> Tensor:
    """From X with norm 1, repeat X = a X + (b G + c G G) X, where G = X X^T."""
    x = wide / wide.norm().clamp(min=_SMALLEST_NORM)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x
