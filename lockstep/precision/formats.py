"""Small floats and integers, and rounding to them without leaving fp32."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lockstep.core.errors import UserError

FP32_MAX = torch.finfo(torch.float32).max
_EXPONENT_MASK = 0x7F800000
_FP32_EXPONENT_BITS, _FP32_MANTISSA_BITS = 8, 23


@dataclass(frozen=True, init=False)
class Format:
    """A signed floating-point format with subnormals and IEEE 754's exponent bias, or one of integers.

    Args:
        exponent_bits: A number up to 6. With none, the values are integers in two's complement.
        mantissa_bits: A number from 0 to 10.
        largest: The largest finite value, if the format gives up its highest codes for infinity or NaN.

    Example:
        >>> Format(exponent_bits=3, mantissa_bits=2).largest  # OCP's FP6 E3M2
        28.0
        >>> int8 = Format(exponent_bits=0, mantissa_bits=7)
        >>> int8.lowest, int8.largest
        (-128.0, 127.0)
    """

    exponent_bits: int
    mantissa_bits: int
    # In units of the smallest subnormal. The compiler would take a float for a variable, and fail on two formats.
    # The constructor takes it too, because torch 2.9's compiler rebuilds a dataclass by passing it every field.
    _largest: int = field(kw_only=True)

    def __init__(
        self, exponent_bits: int, mantissa_bits: int, largest: float | None = None, *, _largest: int | None = None
    ) -> None:
        bits = (exponent_bits, mantissa_bits)
        is_small = exponent_bits in range(7) and mantissa_bits in range(11) and any(bits)
        if not is_small and bits != (_FP32_EXPONENT_BITS, _FP32_MANTISSA_BITS):
            raise UserError(
                "A Format has up to 6 exponent bits and up to 10 mantissa bits, and at least one of either, "
                f"not {exponent_bits!r} and {mantissa_bits!r}."
            )
        highest = _largest or int((2 ** (mantissa_bits + 1) - 1) * 2 ** (2**exponent_bits - 2))
        vars(self).update(exponent_bits=exponent_bits, mantissa_bits=mantissa_bits, _largest=highest)
        if largest is not None:
            nearest = round_to(self, torch.tensor(float(largest), dtype=torch.float32, device="cpu")).item()
            if not 0 < largest == nearest:
                raise UserError(f"largest must be a positive value of the format, such as {nearest:g}, not {largest}.")
            vars(self)["_largest"] = int(largest / smallest_normal(self) * 2**mantissa_bits)

    @property
    def largest(self) -> float:
        return self._largest * smallest_normal(self) / 2**self.mantissa_bits

    @property
    def lowest(self) -> float:
        is_twos_complement = not self.exponent_bits and self._largest == 2**self.mantissa_bits - 1
        return -self.largest - 1 if is_twos_complement else -self.largest

    def round(self, values: Tensor) -> Tensor:
        """Round to the nearest value of the format, as a scale rule may do to compare its choices.

        Args:
            values: A tensor of floats.

        Returns:
            An fp32 tensor. Ties go to the even value, and values beyond the range to its ends.
        """
        return values.float() if is_fp32(self) else round_to(self, values.float())


def is_fp32(format: Format) -> bool:
    return format.mantissa_bits == _FP32_MANTISSA_BITS


def smallest_normal(format: Format) -> float:
    if not format.exponent_bits:  # all values are subnormal, and 1 apart
        return 2.0**format.mantissa_bits
    return 2.0 ** (2 - 2 ** (format.exponent_bits - 1))


def round_to(format: Format, values: Tensor, noise: Tensor | None = None) -> Tensor:
    """The nearest value of the format, ties to even, as fp32. It saturates, at infinity too; NaN stays.

    With `noise`, uniform between -0.5 and 0.5, it picks either neighbour with the odds that leave no bias.
    """
    values = values.clamp(format.lowest, format.largest)
    binade = floor_power_of_two(values).clamp(min=smallest_normal(format))
    if noise is not None:
        values = values + noise * (binade * 2.0**-format.mantissa_bits)
    # Beside this number fp32's own spacing is the format's, so the addition does the rounding. That vectorises,
    # where a cast to a float8 dtype is ten times slower on a CPU.
    offset = binade * (1.5 * 2.0 ** (_FP32_MANTISSA_BITS - format.mantissa_bits))
    return (values + offset) - offset


def floor_power_of_two(values: Tensor) -> Tensor:
    """2 ** floor(log2(|x|)) of fp32 values, exactly; 0 for subnormals, and infinity for infinities and NaN."""
    return (values.view(torch.int32) & _EXPONENT_MASK).view(torch.float32)


def divide(dividend: Tensor | float, divisor: Tensor | float) -> Tensor:
    """The fp32 value nearest to the quotient, so that every device finds the same scales.

    torch multiplies by a reciprocal if the dividend is a number, and on a GPU also if the divisor is. Compiled for a
    GPU, any division is approximate. In fp64 these errors are too small to change the result.
    """
    tensor = dividend if isinstance(dividend, Tensor) else divisor
    assert isinstance(tensor, Tensor)
    if tensor.is_cuda:
        return (_widened(dividend) / _widened(divisor)).float()
    return (tensor if tensor is dividend else torch.full_like(tensor, dividend)) / divisor  # type: ignore[arg-type]


def _widened(value: Tensor | float) -> Any:
    """In fp64, from the fp32 value that a CPU would use."""
    if isinstance(value, Tensor):
        return value.double()
    unit = 2.0 ** (math.floor(math.log2(value)) - _FP32_MANTISSA_BITS)
    return round(value / unit) * unit


E4M3 = Format(4, 3, largest=448)
E5M2 = Format(5, 2, largest=57344)
E2M1 = Format(2, 1)
INT8 = Format(0, 7)
INT4 = Format(0, 3)
FP32 = Format(_FP32_EXPONENT_BITS, _FP32_MANTISSA_BITS)  # stands for no rounding at all

# torch 2.9 cannot vmap the reinterpretation in `floor_power_of_two`. It moves no axis.
if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::view.dtype", "FuncTorchBatched"):
    torch.library.register_vmap("aten::view.dtype", lambda _, dims, x, dtype: (x.view(dtype), dims[0]))
