"""The quantised matmul as autograd Functions.

They are pure, which lets them run eagerly, compiled, under vmap and under activation checkpointing alike. What they
read of their operands leaves as the gradient of a zero tensor, the probe.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lockstep.precision.arithmetic import Arithmetic, Scaling
from lockstep.precision.storage import FP8, Packed, Stored, pack, unpack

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
        amaxes: Tensor | None,
    ) -> Tensor:
        return _distinct(arithmetic.forward(x, w, Scaling(scales, key, amaxes)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.arithmetic, ctx.listener = inputs[:2]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        scales, key, probe, x, w, amaxes = ctx.saved_tensors
        needed = ctx.needs_input_grad[5], ctx.needs_input_grad[6]
        dx, dw, readings = _gradients(ctx.arithmetic, Scaling(scales, key, amaxes), probe, x, w, g, needed)
        if ctx.listener:
            ctx.listener(readings)
        return None, None, None, None, readings, dx, dw, None


def _distinct(output: Tensor) -> Tensor:
    """A Function's output must be no view, or a following in-place operation fails.

    Under torch 2.11's compiler, one that is also an intermediate value gets a gradient of zero, and a cast that
    changes nothing is enough for that. Inductor removes this copy.
    """
    return output.clone() if torch.compiler.is_compiling() or output._base is not None else output


def _gradients(
    arithmetic: Arithmetic,
    scaling: Scaling,
    probe: Tensor | None,
    x: Tensor,
    w: Stored,
    g: Tensor,
    needed: tuple[bool, bool],
) -> tuple[Any, Any, Tensor | None]:
    """Those of the input and of the weight, where they are needed, and that of the probe."""
    with torch.no_grad():
        dx, of_dx = arithmetic.input_gradient(g, w, scaling, x.dtype) if needed[0] else (None, {})
        dw, of_dw = arithmetic.weight_gradient(g, x, scaling) if needed[1] else (None, {})
        readings = None if probe is None else arithmetic.readings((x, w, g), scaling, probe.shape[-1], of_dx | of_dw)
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        dx, dw = _StraightThrough.apply(dx, dw, x, unpack(w), g)
    return dx, dw, readings


class _StraightThrough(torch.autograd.Function):
    """For a second derivative: the quantised gradients, with the derivatives of the exact g @ w and g.T @ x."""

    generate_vmap_rule = True

    @staticmethod
    def forward(dx: Tensor | None, dw: Tensor | None, x: Tensor, w: Tensor, g: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(None if each is None else each.detach() for each in (dx, dw))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, of_dx: Tensor | None, of_dw: Tensor | None) -> tuple[Tensor | None, ...]:
        x, w, g = ctx.saved_tensors
        of_x = of_w = None
        of_g = torch.zeros_like(g)
        if of_dx is not None:
            of_w = g.mT.to(w.dtype) @ of_dx.to(w.dtype)
            of_g = of_g + of_dx.to(w.dtype) @ w.mT
        if of_dw is not None:
            of_x = g.to(x.dtype) @ of_dw.to(x.dtype)
            of_g = of_g + x @ of_dw.to(x.dtype).mT
        return None, None, of_x, of_w, of_g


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
        dx, dw, readings = _gradients(
            ctx.arithmetic, Scaling(scales, key), probe, x, Packed(data, step), g, (True, True)
        )
        return None, None, None, None, readings, dx, None, None, *pack(dw.float(), FP8)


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
