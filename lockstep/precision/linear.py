"""A linear layer whose forward matmul and both backward matmuls are quantised.

The autograd Functions here are pure, which lets them run eagerly, compiled, under vmap and under activation
checkpointing alike. What they see leaves as the gradient of a zero tensor, the probe, and the engine updates the
scales once a step.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lockstep.precision import matmuls
from lockstep.precision.formats import E4M3
from lockstep.precision.scaling import GRADIENT, INPUT, WEIGHT, Quantized, Recipe
from lockstep.precision.storage import FP8, Level, Packed, Stored, pack, unpack

# The probe's last axis. A training step asks for the amax under delayed scaling, and otherwise for nothing.
READINGS = ("amax", "scale", "saturated", "flushed", "snr_db")
_EXACT_DB = 200.0  # stands for no noise at all, which JSON could not hold


@dataclass(frozen=True)
class Arithmetic:
    """y = x @ w.T and its gradients. Each operand is quantised along its own matmul's inner dimension."""

    recipe: Recipe
    emulated: bool
    wide_level: Level | None = None  # a storage level whose weights and gradients are held in fp32

    def forward(self, x: Tensor, w: Stored, scales: Tensor) -> Tensor:
        return self._multiply(self.recipe.quantize(x, INPUT, scales), self._weight(w, scales), x.dtype)

    def backward(self, g: Tensor, x: Tensor, w: Stored, scales: Tensor) -> tuple[Tensor, Tensor]:
        quantize = self.recipe.quantize
        g_rows = quantize(g, GRADIENT, scales)
        if self.recipe.per_tensor:  # the forward pass's operands serve again, which a compiler notices
            forward = (g_rows, quantize(x, INPUT, scales), self._weight(w, scales))
            g_columns, x_columns, w_columns = (each._replace(values=each.values.T) for each in forward)
        else:
            g_columns, x_columns = quantize(g.T, GRADIENT, scales), quantize(x.T, INPUT, scales)
            w_columns = quantize(unpack(w).T, WEIGHT, scales)
        dx, dw = self._multiply(g_rows, w_columns, x.dtype), self._multiply(g_columns, x_columns, x.dtype)
        return dx, unpack(pack(dw.float(), FP8)) if self.wide_level else dw

    def readings(self, operands: tuple[Tensor, Stored, Tensor], scales: Tensor, count: int) -> Tensor:
        """[roles, count]: the first `count` of `READINGS` for the input, the weight and the gradient."""
        if count == 0:
            return scales.new_zeros(len(operands), 0)
        if count == 1:
            return torch.stack([unpack(operand).abs().amax().float() for operand in operands])[:, None]
        return torch.stack([self._health(operand, role, scales) for role, operand in enumerate(operands)])

    def _multiply(self, a: Quantized, b: Quantized, dtype: torch.dtype) -> Tensor:
        return (matmuls.emulated if self.emulated else matmuls.scaled_mm)(a, b, dtype)

    def _weight(self, w: Stored, scales: Tensor) -> Quantized:
        if self.wide_level and self.wide_level.working:
            w = pack(unpack(w).float(), self.wide_level.working)
        if isinstance(w, Packed) and w.data.dtype == FP8:  # already an operand: a second scale would round it twice
            return Quantized(w.data.float(), w.step, E4M3)
        return self.recipe.quantize(unpack(w), WEIGHT, scales)

    def _health(self, operand: Stored, role: int, scales: Tensor) -> Tensor:
        exact = self.recipe.grouped(unpack(operand))
        if role == WEIGHT:
            values, inverse_scale, format = self._weight(operand, scales)
        else:
            values, inverse_scale, format = self.recipe.quantize(unpack(operand), role, scales)
        size = exact.abs()
        amax, count = size.amax(), _count(size)
        # The slack keeps an amax that was scaled to the largest value, and landed one fp32 digit above, from counting.
        beyond = (size - inverse_scale * (format.largest * (1 + 2.0**-20))).relu()
        saturated, flushed = (part / count.clamp(min=1) for part in (_count(beyond), count - _count(values.abs())))
        signal, noise = ((t / amax).square().sum() for t in (size, values * inverse_scale - exact))
        snr = torch.where(amax == 0, _EXACT_DB, (10 * (signal / noise).log10()).clamp(max=_EXACT_DB))
        return torch.stack([amax, 1 / inverse_scale.amax(), saturated, flushed, snr])


def _count(sizes: Tensor) -> Tensor:
    """How many are above zero. A CPU sums floats much faster than it sums booleans."""
    return sizes.sign().sum()


class _Matmul(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(arithmetic: Arithmetic, x: Tensor, w: Tensor, scales: Tensor, probe: Tensor) -> Tensor:
        return arithmetic.forward(x, w, scales)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.arithmetic = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        x, w, scales, probe = ctx.saved_tensors
        dx, dw = ctx.arithmetic.backward(g, x, w, scales)
        return None, dx, dw, None, ctx.arithmetic.readings((x, w, g), scales, probe.shape[-1])


class _PackedMatmul(_Matmul):
    """The matmul with a packed weight, which is widened only for the moment of its use.

    Autograd gives a gradient its tensor's type, so the weight's FP8 gradient goes to a sink: an FP8 tensor of the
    weight's shape with one element behind it.
    """

    @staticmethod
    def forward(  # type: ignore[override]
        arithmetic: Arithmetic,
        x: Tensor,
        data: Tensor,
        step: Tensor,
        scales: Tensor,
        probe: Tensor,
        sink: Tensor,
        sink_step: Tensor,
    ) -> Tensor:
        return arithmetic.forward(x, Packed(data, step), scales)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        x, data, step, scales, probe, _, _ = ctx.saved_tensors
        w = Packed(data, step)
        dx, dw = ctx.arithmetic.backward(g, x, w, scales)
        packed = pack(dw.float(), FP8)
        readings = ctx.arithmetic.readings((x, w, g), scales, probe.shape[-1])
        return None, dx, None, None, None, readings, packed.data, packed.step


class _Widen(torch.autograd.Function):
    """A packed weight in fp32, for a model that reads it and does not call its layer."""

    generate_vmap_rule = True

    @staticmethod
    def forward(data: Tensor, step: Tensor, sink: Tensor, sink_step: Tensor) -> Tensor:
        return unpack(Packed(data, step))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *pack(g, FP8)


class Operands(NamedTuple):
    """What the converted layers need for one forward pass, beside their parameters."""

    scales: Tensor  # [layers, roles]
    probe: Tensor  # [layers, calls, roles, readings]. Gradients add, so every call of a layer has a row of its own.
    packed: Mapping[str, Packed] = {}  # under a storage level, the weights by name
    sinks: Mapping[str, Packed] = {}


class Tape:
    """Carries the operands to the layers, past a model whose `forward` knows nothing of them.

    They stay after the forward pass, so that a checkpointed block recomputes with the same scales.
    """

    operands: Operands
    probes: list[Tensor]  # that of the operands, and more like it if a layer is called more often than it has rows
    calls: dict[int, int]

    def load(self, operands: Operands) -> None:
        self.operands = operands
        self.probes = [operands.probe]
        self.calls = {}

    def probe(self, layer: int) -> Tensor:
        """The row for the next call of a layer."""
        first = self.operands.probe
        # The compiler allows no counting inside a checkpointed block. Should a layer there run more often than was
        # estimated, its amaxes add up, which errs towards a smaller scale.
        if not first.shape[-1] or (torch.compiler.is_compiling() and first.shape[1] == 1):
            return first[layer, 0]
        call = self.calls.get(layer, 0)
        self.calls[layer] = call + 1
        number, row = call // first.shape[1], call % first.shape[1]
        if number == len(self.probes):
            self.probes.append(torch.zeros_like(first).requires_grad_())
        return self.probes[number][layer, row]

    def readings(self) -> list[Tensor]:
        """What a backward pass has left in the probes."""
        return [torch.zeros_like(probe) if probe.grad is None else probe.grad for probe in self.probes]


class QuantizedLinear(nn.Linear):
    """An `nn.Linear` that has been converted in place, and so has kept its parameters, hooks and attributes."""

    weight_name: str
    index: int
    arithmetic: Arithmetic
    tape: Tape

    @staticmethod
    def convert(linear: Any, name: str, index: int, arithmetic: Arithmetic, tape: Tape) -> "QuantizedLinear":
        kind = type(linear)
        linear.__class__ = QuantizedLinear if kind is nn.Linear else type(kind.__name__, (QuantizedLinear, kind), {})
        vars(linear).update(weight_name=f"{name}.weight".lstrip("."), index=index, arithmetic=arithmetic, tape=tape)
        return linear

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and name not in self._parameters:  # a storage level has taken it away
            operands = self.tape.operands
            return _Widen.apply(*operands.packed[self.weight_name], *operands.sinks[self.weight_name])
        return super().__getattr__(name)

    def forward(self, input: Tensor) -> Tensor:
        x = input
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        operands, rows = self.tape.operands, x.reshape(-1, self.in_features)
        if not rows.shape[0]:  # an expert to which no sample was routed has no amax
            return nn.functional.linear(x, self.weight.to(x.dtype))
        scales, probe = operands.scales[self.index], self.tape.probe(self.index)
        if self.weight_name in operands.sinks:
            (data, step), (sink, sink_step) = operands.packed[self.weight_name], operands.sinks[self.weight_name]
            y = _PackedMatmul.apply(self.arithmetic, rows, data, step, scales, probe, sink, sink_step)
        else:
            y = _Matmul.apply(self.arithmetic, rows, self.weight, scales, probe)
        # A following in-place operation must not get a view of a custom Function's output.
        y = y.clone() if self.bias is None else y + self.bias.to(y.dtype)
        return y.reshape(*x.shape[:-1], self.out_features)
