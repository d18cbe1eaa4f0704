"""`scaled_mm`: a GPU's FP8 matmul on any device, for testing code of one's own."""

import torch
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.native.build import requested
from lockstep.precision.accumulators import find_adder, sums
from lockstep.precision.formats import E4M3, E5M2

_FORMATS = {torch.float8_e4m3fn: E4M3, torch.float8_e5m2: E5M2}


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | float,
    scale_b: Tensor | float,
    *,
    accumulator: str = "fp32",
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Compute what `torch._scaled_mm` does on a GPU that does not split K, on any device and for any sizes and strides.

    Args:
        a: A matrix shaped [M, K], in `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        b: A matrix shaped [K, N], in either of those types.
        scale_a: The factor for `a`: one fp32 number, or [M, 1] of them.
        scale_b: The factor for `b`: one, or [1, N].
        accumulator: How the products are added: "h100", "h100_fast" for `use_fast_accum=True`, "ada", or "fp32",
            which is no GPU's way.
        out_dtype: `torch.float32`, `torch.bfloat16` or `torch.float16`.

    Returns:
        A matrix shaped [M, N], without a gradient.

    Example:
        >>> a = torch.tensor([[256.0, 2**-6]]).to(torch.float8_e4m3fn)
        >>> b = torch.ones(2, 1).to(torch.float8_e4m3fn)
        >>> [scaled_mm(a, b, 1.0, 1.0, accumulator=name).item() for name in ("fp32", "h100")]
        [256.015625, 256.0]
    """
    adder = find_adder(accumulator)
    for operand in (a, b):
        if not isinstance(operand, Tensor) or operand.dtype not in _FORMATS:
            found = getattr(operand, "dtype", type(operand).__name__)
            raise UserError(f"scaled_mm takes tensors in torch.float8_e4m3fn or torch.float8_e5m2, not {found}.")
    if not a.ndim == b.ndim == 2 or a.shape[1] != b.shape[0]:
        raise UserError(f"scaled_mm takes operands shaped [M, K] and [K, N], not {list(a.shape)} and {list(b.shape)}.")
    if a.device != b.device:
        raise UserError(f"scaled_mm takes operands on one device, not on {a.device} and {b.device}.")
    if out_dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise UserError(f"out_dtype must be torch.float32, torch.bfloat16 or torch.float16, not {out_dtype!r}.")
    scale = _scale("scale_a", scale_a, (len(a), 1), a.device) * _scale("scale_b", scale_b, (1, b.shape[1]), a.device)

    left, right = a.detach().float(), b.detach().float()
    with torch.autocast(a.device.type, enabled=False):
        total = left @ right
        if adder and left.numel() and right.numel():  # an infinity or a NaN spreads as it does in fp32
            finite = left.nan_to_num(0, 0, 0), right.T.nan_to_num(0, 0, 0)
            added = sums(*finite, (_FORMATS[a.dtype], _FORMATS[b.dtype]), adder, requested())
            total = added.where(total.isfinite(), total)
    return (total * scale + 0.0).to(out_dtype)  # a GPU's zero is positive


def _scale(name: str, given: Tensor | float, shape: tuple[int, int], device: torch.device) -> Tensor:
    scale = torch.tensor(given, dtype=torch.float32) if isinstance(given, int | float) else given
    if not isinstance(scale, Tensor) or scale.dtype != torch.float32 or (scale.numel() != 1 and scale.shape != shape):
        found = f"{list(scale.shape)} in {scale.dtype}" if isinstance(scale, Tensor) else f"a {type(scale).__name__}"
        raise UserError(f"{name} must be one fp32 number, or {list(shape)} of them, not {found}.")
    return scale.detach().to(device).reshape(shape if scale.numel() != 1 else ())
