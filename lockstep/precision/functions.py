"""The quantised matmul as autograd Functions.

They are pure, which lets them run eagerly, compiled, under vmap and under activation checkpointing alike. What they
read of their operands leaves as the gradient of a zero tensor, the probe.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lockstep.core.torch_private import is_in_transform
from lockstep.precision.arithmetic import Arithmetic, Scaling
from lockstep.precision.storage import FP8, Packed, pack, unpack

Listener = Callable[[Tensor], None]  # takes the readings at once, which only an eager pass can do


class QuantizedMatmul(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        arithmetic: Arithmetic,
        listener: Listener | None,
        scales: Tensor | None,
        key: Tensor | None,
        probe: Tensor | None,
        x: Tensor,
        w: Tensor,
    ) -> Tensor:
        return _distinct(arithmetic.forward(x, w, Scaling(scales, key)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.arithmetic, ctx.listener = inputs[:2]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        scales, key, probe, x, w = ctx.saved_tensors
        arithmetic = ctx.arithmetic
        scaling = Scaling(scales, key)
        dx = arithmetic.input_gradient(g, w, scaling, x.dtype) if ctx.needs_input_grad[5] else None
        dw = arithmetic.weight_gradient(g, x, scaling) if ctx.needs_input_grad[6] else None
        if torch.is_grad_enabled() and not (torch.compiler.is_compiling() or is_in_transform()):
            dx = _straight_through(dx, g, w)
            dw = _straight_through(dw, g.mT, x)
        readings = None if probe is None else arithmetic.readings((x, w, g), scaling, probe.shape[-1])
        if ctx.listener:
            ctx.listener(readings)
        return None, None, None, None, readings, dx, dw


def _distinct(output: Tensor) -> Tensor:
    """Under torch 2.11's compiler, an output that is also an intermediate value gets a gradient of zero.

    A cast that changes nothing is enough for that. Inductor removes this copy.
    """
    return output.clone() if torch.compiler.is_compiling() else output


def _straight_through(rounded: Tensor | None, left: Tensor, right: Tensor) -> Tensor | None:
    """For a second derivative: the value of a quantised matmul, with the gradient of the exact one."""
    if rounded is None:
        return None
    exact = (left.to(right.dtype) @ right).to(rounded.dtype)
    return rounded.detach() + (exact - exact.detach())


class PackedMatmul(QuantizedMatmul):
    """The matmul with a packed weight, which is widened only for the moment of its use.

    Autograd gives a gradient its tensor's type, so the weight's FP8 gradient goes to a sink: an FP8 tensor of the
    weight's shape with one element behind it.
    """

    @staticmethod
    def forward(  # type: ignore[override]
        arithmetic: Arithmetic,
        listener: None,
        scales: Tensor | None,
        key: Tensor | None,
        probe: Tensor | None,
        x: Tensor,
        data: Tensor,
        step: Tensor,
        sink: Tensor,
        sink_step: Tensor,
    ) -> Tensor:
        return _distinct(arithmetic.forward(x, Packed(data, step), Scaling(scales, key)))

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        scales, key, probe, x, data, step, _, _ = ctx.saved_tensors
        arithmetic = ctx.arithmetic
        scaling = Scaling(scales, key)
        w = Packed(data, step)
        dx = arithmetic.input_gradient(g, w, scaling, x.dtype)
        dw = pack(arithmetic.weight_gradient(g, x, scaling).float(), FP8)
        readings = None if probe is None else arithmetic.readings((x, w, g), scaling, probe.shape[-1])
        return None, None, None, None, readings, dx, None, None, dw.data, dw.step


class Widen(torch.autograd.Function):
    """A packed weight in fp32, for a model that reads it and does not call its layer."""

    generate_vmap_rule = True

    @staticmethod
    def forward(data: Tensor, step: Tensor, sink: Tensor, sink_step: Tensor) -> Tensor:
        return _distinct(unpack(Packed(data, step)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *pack(g, FP8)
