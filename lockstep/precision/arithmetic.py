"""A layer's three matmuls under a recipe, as pure functions, and what their casts do to the operands."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeGuard

import torch
from torch import Tensor

from lockstep.core.pieces import is_dtensor
from lockstep.native.build import AUTO, REFERENCE, path_for
from lockstep.precision import accumulators, matmuls, native
from lockstep.precision.accumulators import Adder
from lockstep.precision.casts import (
    DELAYED,
    TENSOR,
    Cast,
    QuantizedOperand,
    blocked,
    quantize_operand,
    tensor_amax,
    transformed,
)
from lockstep.precision.formats import E4M3, Format
from lockstep.precision.recipes import GRADIENT, INPUT, PASSES, WEIGHT, Recipe, starting_cast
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
_STORED = Cast(E4M3, scale=DELAYED)  # gives a weight that is stored in FP8 its own codes again

Backend = Literal["emulated", "torch", "auto"]  # auto takes torch's matmul wherever a GPU has it


class Scaling(NamedTuple):
    """What casts may need beside their operand."""

    scales: Tensor | None  # the delayed ones, by role
    key: Tensor | None  # of stochastic rounding
    amaxes: Tensor | None = None  # of the input and the weight, if they are known


class Product(NamedTuple):
    values: Tensor
    amaxes: dict[int, Tensor]  # by role, of the operands that the matmul has measured on its way


@dataclass(frozen=True)
class Arithmetic:
    """y = x @ w.T and its gradients. Each operand is quantised along its own matmul's inner dimension."""

    recipe: Recipe
    backend: Backend
    wide_level: Level | None = None  # a storage level whose weights and gradients are held in fp32
    kernel: str = AUTO  # what emulates on a CPU
    adder: Adder | None = None  # the tensor core whose sums are emulated, or which torch's matmul runs on

    def amaxes(self, x: Tensor, w: Tensor) -> Tensor | None:
        """On a GPU, those of an input and a weight that have one scale each, so that no later pass measures them."""
        casts = self.recipe.forward
        if x.is_cuda and isinstance(casts, tuple) and all(cast.rounds and _serves_both_matmuls(cast) for cast in casts):
            return torch.stack([tensor_amax(x), tensor_amax(w)])
        return None

    def forward(self, x: Tensor, w: Stored, scaling: Scaling) -> Tensor:
        return self._matmul("forward", x, w, (False, False), scaling, x.dtype).values

    def input_gradient(self, g: Tensor, w: Stored, scaling: Scaling, dtype: torch.dtype) -> Product:
        return self._matmul("input_gradient", g, w, (False, True), scaling, dtype)

    def weight_gradient(self, g: Tensor, x: Tensor, scaling: Scaling) -> Product:
        dw = self._matmul("weight_gradient", g, x, (True, True), scaling, x.dtype)
        return Product(unpack(pack(dw.values.float(), FP8)), dw.amaxes) if self.wide_level else dw

    def readings(
        self, operands: tuple[Tensor, Stored, Tensor], scaling: Scaling, count: int, amaxes: Mapping[int, Tensor]
    ) -> Tensor:
        """[roles, count]: the first `count` of `READINGS` for the input, the weight and the gradient."""
        if count == 1:
            amaxes = amaxes if scaling.amaxes is None else dict(enumerate(scaling.amaxes.unbind()))
            found = [amaxes[role] if role in amaxes else tensor_amax(unpack(of)) for role, of in enumerate(operands)]
            return torch.stack(found)[:, None]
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
    ) -> Product:
        casts = getattr(self.recipe, name)
        if start := starting_cast(self.recipe, name):
            right = self._as_in_forward(right, PASSES[name][1], start, scaling)
        if isinstance(casts, tuple) and self._is_native(left, *casts):
            return self._natively(name, (left, right), transposed, scaling, dtype)
        with torch.autocast(left.device.type, enabled=False):
            if not isinstance(casts, tuple):
                turned = _turn(left, transposed[0]), _turn(right, transposed[1])
                return Product(matmuls.unquantized(*turned, casts, dtype), {})
            if not (casts[0].rounds and casts[1].rounds):  # hardware widens the one, and multiplies as without it
                first = self._rounded(left, PASSES[name][0], casts[0], transposed[0], scaling)
                second = self._rounded(right, PASSES[name][1], casts[1], transposed[1], scaling)
                return Product(matmuls.unquantized(first, second, dtype, dtype), {})
            a = self._quantize(left, PASSES[name][0], casts[0], transposed[0], scaling)
            b = self._quantize(right, PASSES[name][1], casts[1], transposed[1], scaling)
            adder = self.adder.in_pass(name) if self.adder else None
            on_gpu = self.backend == "auto" and left.is_cuda and not matmuls.obstacle(casts, left.device, dtype)
            if self.backend == "torch" or on_gpu:
                return Product(matmuls.scaled_mm(a, b, casts, dtype, adder is not None and adder.is_fast), {})
            if adder:
                return Product(accumulators.multiply(a, b, casts, adder, self.kernel).to(dtype), {})
            return Product(matmuls.emulated(a, b, casts, dtype), {})

    def _rounded(self, operand: Stored, role: int, cast: Cast, transposed: bool, scaling: Scaling) -> Tensor:
        """The values that an operand's codes and scales stand for."""
        matrix = _turn(operand, transposed)
        if not cast.rounds:
            return transformed(matrix, cast, scaling.key) if cast.transform else matrix
        if self._is_native(matrix, cast):
            described = self._for_the_kernel(operand, role, cast, transposed, scaling)
            return native.rounded(described, scaling.key, path_for(self.kernel))
        return self._quantize(operand, role, cast, transposed, scaling).dequantized()

    def _as_in_forward(self, operand: Stored, role: int, cast: Cast, scaling: Scaling) -> Tensor:
        """Round it again, which gives the same values, so that a layer saves nothing but its operands."""
        with torch.autocast(unpack(operand).device.type, enabled=False):
            rounded = self._rounded(operand, role, cast, False, scaling)
            if not cast.transform:
                return rounded
            identity = torch.eye(unpack(operand).shape[-1], device=rounded.device)
            return rounded @ transformed(identity, cast, scaling.key).mT

    def _is_native(self, operand: Tensor, *casts: Cast) -> bool:
        """Sharded tensors know only torch's own operators, and an exported program must run without Lockstep."""
        if self.backend == "torch" or not operand.is_cpu or is_dtensor(operand) or torch.compiler.is_exporting():
            return False
        return all(native.takes(cast) for cast in casts) and path_for(self.kernel) != REFERENCE

    def _natively(
        self,
        name: str,
        operands: tuple[Tensor, Stored],
        transposed: tuple[bool, bool],
        scaling: Scaling,
        dtype: torch.dtype,
    ) -> Product:
        """What `_quantize` and `matmuls.emulated` do together, in one call of the native kernel."""
        sides = list(zip(operands, PASSES[name], getattr(self.recipe, name), transposed, strict=True))
        a, b = (self._for_the_kernel(*side, scaling) for side in sides)
        adder = self.adder.in_pass(name) if self.adder else ()
        values, amaxes = native.matmul(a, b, scaling.key, path_for(self.kernel), adder)
        known = {role: amaxes[at] for at, (_, role, cast, _) in enumerate(sides) if self._kernel_sees(role, cast)}
        return Product(values.to(dtype), known)

    def _for_the_kernel(
        self, operand: Stored, role: int, cast: Cast, transposed: bool, scaling: Scaling
    ) -> native.Operand:
        operand = self._as_used(operand, role)
        scale = None if scaling.scales is None else scaling.scales[role]
        if _is_in_fp8(operand):
            cast, scale = _STORED, 1 / operand.step
        shared = transposed and _serves_both_matmuls(cast)
        return native.Operand(_turn(operand, transposed), cast, scale, 2 * role + (transposed and not shared), shared)

    def _kernel_sees(self, role: int, cast: Cast) -> bool:
        """Whether the kernel gets the operand itself, and so can measure it."""
        return not (native.has_own_transform(cast) or cast.from_forward or (role == WEIGHT and self.wide_level))

    def _as_used(self, operand: Stored, role: int) -> Stored:
        if role == WEIGHT and self.wide_level and self.wide_level.working:
            return pack(unpack(operand).float(), self.wide_level.working)
        return operand

    def _quantize(self, operand: Stored, role: int, cast: Cast, transposed: bool, scaling: Scaling) -> QuantizedOperand:
        if transposed and _serves_both_matmuls(cast):  # which a compiler notices
            return self._quantize(operand, role, cast, False, scaling).transposed()
        operand = self._as_used(operand, role)
        if _is_in_fp8(operand):
            return QuantizedOperand(operand.data.float(), operand.step, *operand.data.shape)
        scale = None if scaling.scales is None else scaling.scales[role]
        is_measured = role != GRADIENT and _serves_both_matmuls(cast) and self._kernel_sees(role, cast)
        amax = scaling.amaxes[role] if scaling.amaxes is not None and is_measured else None
        return quantize_operand(_turn(operand, transposed), cast, scale, scaling.key, 2 * role + transposed, amax)

    def _health(self, operand: Stored, role: int, scaling: Scaling) -> Tensor:
        """Measure what quantising does to an operand, in the first of its two matmuls that quantises it."""
        for name, side, transposed in _USES[role]:
            casts = getattr(self.recipe, name)
            if not isinstance(casts, tuple) or not casts[side].rounds:
                continue
            cast = casts[side]
            matrix = _turn(operand, transposed)
            if self._is_native(matrix, cast) and self._kernel_sees(role, cast):
                described = self._for_the_kernel(operand, role, cast, transposed, scaling)
                return native.readings(described, scaling.key, path_for(self.kernel))
            quantized = self._quantize(operand, role, cast, transposed, scaling)
            exact = blocked(transformed(matrix, cast, scaling.key), cast.block)
            return torch.stack([matrix.abs().amax().float(), *_damage(exact, quantized, cast.format)])
        amax = unpack(operand).abs().amax().float()
        return torch.stack([amax, *(torch.full_like(amax, value) for value in (1, 0, 0, _EXACT_DB))])


def _serves_both_matmuls(cast: Cast) -> bool:
    """Whether a tensor is rounded once, and its transpose has the same codes."""
    return cast.block == TENSOR and not cast.transform


def _is_in_fp8(operand: Stored) -> TypeGuard[Packed]:
    """Such a weight keeps its scale, since a second one would round it twice."""
    return isinstance(operand, Packed) and operand.data.dtype == FP8


def _turn(operand: Stored, transposed: bool) -> Tensor:
    return unpack(operand).mT if transposed else unpack(operand)


def _damage(exact: Tensor, quantized: QuantizedOperand, format: Format) -> tuple[Tensor, ...]:
    """Compute the scale, the saturated and flushed shares, and the signal-to-noise ratio in dB."""
    values = quantized.values
    inverse_scale = quantized.inverse_scale
    size = exact.abs()
    amax = size.amax()
    count = _count(size)
    # The slack keeps an amax that was scaled to the largest value, and landed one fp32 digit above, from counting.
    lowest, largest = (inverse_scale * (end * (1 + 2.0**-20)) for end in (format.lowest, format.largest))
    beyond = torch.maximum(exact - largest, lowest - exact).relu() * inverse_scale.sign()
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
