"""A layer's three matmuls under a recipe, as pure functions, and what their casts do to the operands."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lockstep.precision import matmuls
from lockstep.precision.casts import TENSOR, Cast, QuantizedOperand, blocked, quantize_operand, tensor_amax, transformed
from lockstep.precision.recipes import GRADIENT, INPUT, PASSES, WEIGHT, Recipe
from lockstep.precision.storage import FP8, Level, Packed, Stored, pack, unpack

# A training step asks for the amax under delayed scaling, and otherwise for nothing.
READINGS = ("amax", "scale", "saturated", "flushed", "snr_db")
_EXACT_DB = 200.0  # stands for no noise at all, which JSON could not hold
# For each role, its two matmuls: in which, on which side, and whether it is transposed there.
_USES = {
    INPUT: (("forward", 0, False), ("weight_gradient", 1, True)),
    WEIGHT: (("forward", 1, False), ("input_gradient", 1, True)),
    GRADIENT: (("input_gradient", 0, False), ("weight_gradient", 0, True)),
}

Backend = Literal["emulated", "torch", "auto"]  # auto takes torch's matmul wherever a GPU has it


class Scaling(NamedTuple):
    """What casts may need beside their operand."""

    scales: Tensor | None  # the delayed ones, by role
    key: Tensor | None  # of stochastic rounding


@dataclass(frozen=True)
class Arithmetic:
    """y = x @ w.T and its gradients. Each operand is quantised along its own matmul's inner dimension."""

    recipe: Recipe
    backend: Backend
    wide_level: Level | None = None  # a storage level whose weights and gradients are held in fp32

    def forward(self, x: Tensor, w: Stored, scaling: Scaling) -> Tensor:
        return self._matmul("forward", x, w, (False, False), scaling, x.dtype)

    def input_gradient(self, g: Tensor, w: Stored, scaling: Scaling, dtype: torch.dtype) -> Tensor:
        return self._matmul("input_gradient", g, w, (False, True), scaling, dtype)

    def weight_gradient(self, g: Tensor, x: Tensor, scaling: Scaling) -> Tensor:
        dw = self._matmul("weight_gradient", g, x, (True, True), scaling, x.dtype)
        return unpack(pack(dw.float(), FP8)) if self.wide_level else dw

    def readings(self, operands: tuple[Tensor, Stored, Tensor], scaling: Scaling, count: int) -> Tensor:
        """[roles, count]: the first `count` of `READINGS` for the input, the weight and the gradient."""
        if count == 1:
            return torch.stack([tensor_amax(unpack(operand).float()) for operand in operands])[:, None]
        with torch.autocast(operands[0].device.type, enabled=False):
            return torch.stack([self._health(operand, role, scaling) for role, operand in enumerate(operands)])

    def _matmul(
        self,
        name: str,
        left: Tensor,
        right: Stored,
        transposed: tuple[bool, bool],
        scaling: Scaling,
        dtype: torch.dtype,
    ) -> Tensor:
        casts = getattr(self.recipe, name)
        with torch.autocast(left.device.type, enabled=False):
            if not isinstance(casts, tuple):
                return matmuls.unquantized(_turn(left, transposed[0]), _turn(right, transposed[1]), casts, dtype)
            a = self._quantize(left, PASSES[name][0], casts[0], transposed[0], scaling)
            b = self._quantize(right, PASSES[name][1], casts[1], transposed[1], scaling)
            on_gpu = self.backend == "auto" and left.is_cuda and not matmuls.obstacle(casts, left.device, dtype)
            if self.backend == "torch" or on_gpu:
                return matmuls.scaled_mm(a, b, casts, dtype)
            return matmuls.emulated(a, b, casts, dtype)

    def _quantize(self, operand: Stored, role: int, cast: Cast, transposed: bool, scaling: Scaling) -> QuantizedOperand:
        if transposed and cast.block == TENSOR and not cast.transform:
            # The other matmul's operand serves again, which a compiler notices.
            return self._quantize(operand, role, cast, False, scaling).transposed()
        if role == WEIGHT and self.wide_level and self.wide_level.working:
            operand = pack(unpack(operand).float(), self.wide_level.working)
        if isinstance(operand, Packed) and operand.data.dtype == FP8:  # a second scale would round it twice
            return QuantizedOperand(operand.data.float(), operand.step, *operand.data.shape)
        scale = None if scaling.scales is None else scaling.scales[role]
        return quantize_operand(_turn(operand, transposed), cast, scale, scaling.key, 2 * role + transposed)

    def _health(self, operand: Stored, role: int, scaling: Scaling) -> Tensor:
        """Measure what quantising does to an operand, in the first of its two matmuls that quantises it."""
        amax = unpack(operand).abs().amax().float()
        for name, side, transposed in _USES[role]:
            casts = getattr(self.recipe, name)
            if isinstance(casts, tuple):
                quantized = self._quantize(operand, role, casts[side], transposed, scaling)
                exact = blocked(transformed(_turn(operand, transposed), casts[side]), casts[side].block)
                return torch.stack([amax, *_damage(exact, quantized, casts[side].format.largest)])
        return torch.stack([amax, *(torch.full_like(amax, value) for value in (1, 0, 0, _EXACT_DB))])


def _turn(operand: Stored, transposed: bool) -> Tensor:
    return unpack(operand).mT if transposed else unpack(operand)


def _damage(exact: Tensor, quantized: QuantizedOperand, largest: float) -> tuple[Tensor, ...]:
    """Compute the scale, the saturated and flushed shares, and the signal-to-noise ratio in dB."""
    values = quantized.values
    inverse_scale = quantized.inverse_scale
    size = exact.abs()
    amax = size.amax()
    count = _count(size)
    # The slack keeps an amax that was scaled to the largest value, and landed one fp32 digit above, from counting.
    beyond = (size - inverse_scale * (largest * (1 + 2.0**-20))).relu() * inverse_scale.sign()
    rounded = values * inverse_scale
    saturated, flushed = (part / count.clamp(min=1) for part in (_count(beyond), count - _count(rounded.abs())))
    signal, noise = ((t / amax).square().sum() for t in (size, rounded - exact))
    snr = torch.where(amax == 0, _EXACT_DB, (10 * (signal / noise).log10()).clamp(max=_EXACT_DB))
    return (1 / inverse_scale.amax()).nan_to_num(torch.nan, posinf=1.0), saturated, flushed, snr


def _count(sizes: Tensor) -> Tensor:
    """How many are above zero. A CPU sums floats much faster than it sums booleans."""
    return sizes.sign().sum()


def over_calls(readings: Tensor) -> Tensor:
    """From [..., calls, roles, readings], the largest amax, and the mean of each other reading."""
    made = (readings[..., READINGS.index("scale"), None] != 0).sum(-3)  # a call that was not made has a row of zeros
    return torch.cat([readings[..., :1].amax(-3), readings[..., 1:].sum(-3) / made], -1)
