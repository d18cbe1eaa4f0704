"""The 8- and 4-bit floats, and rounding to them without leaving fp32."""

from dataclasses import dataclass

import torch
from torch import Tensor

_EXPONENT_MASK = 0x7F800000
_FP32_MANTISSA_BITS = 23


@dataclass(frozen=True)
class Format:
    mantissa_bits: int
    smallest_normal: float
    largest: float
    dtype: torch.dtype | None  # None where torch cannot hold single values

    def round(self, values: Tensor, stochastic: bool = False) -> Tensor:
        """The nearest value of this format, ties to even, as fp32. It saturates, at infinity too; NaN stays.

        Stochastic rounding picks either neighbour, with the odds that make the result unbiased.
        """
        values = values.clamp(-self.largest, self.largest)
        binade = floor_power_of_two(values).clamp(min=self.smallest_normal)
        if stochastic:
            spacing = binade * 2.0**-self.mantissa_bits
            steps = values / spacing
            below = steps.floor()
            return (below + (torch.rand_like(steps) < steps - below)) * spacing
        # Beside this number fp32's own spacing is the format's, so the addition does the rounding. That vectorises,
        # where a cast to a float8 dtype is ten times slower on a CPU.
        offset = binade * (1.5 * 2.0 ** (_FP32_MANTISSA_BITS - self.mantissa_bits))
        return (values + offset) - offset


E4M3 = Format(3, 2.0**-6, 448.0, torch.float8_e4m3fn)
E5M2 = Format(2, 2.0**-14, 57344.0, torch.float8_e5m2)
E2M1 = Format(1, 1.0, 6.0, None)


def floor_power_of_two(values: Tensor) -> Tensor:
    """2 ** floor(log2(|x|)) of fp32 values, exactly; 0 for subnormals, and infinity for infinities and NaN."""
    return (values.view(torch.int32) & _EXPONENT_MASK).view(torch.float32)


# torch 2.9 cannot vmap the reinterpretation above. It moves no axis.
if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::view.dtype", "FuncTorchBatched"):
    torch.library.register_vmap("aten::view.dtype", lambda _, dims, x, dtype: (x.view(dtype), dims[0]))
