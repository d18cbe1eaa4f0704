import torch
import torch.nn.functional as F
from torch import nn

from transformer_engine.common.recipe import DelayedScaling, MXFP8BlockScaling
from transformer_engine.pytorch.quantization import DelayedState, FP8GlobalStateManager


def _cast(x, scale, dtype):
    largest = torch.finfo(dtype).max
    return (x * scale).clamp(-largest, largest).to(dtype).float() / scale


def _operand(x, recipe, dtype, state, slot):
    """A matrix in FP8, along its rows and along its columns."""
    x, largest = x.detach().float(), torch.tensor(torch.finfo(dtype).max)
    if isinstance(recipe, MXFP8BlockScaling):
        both = []
        for blocks in (x.unflatten(1, (-1, 32)), x.T.unflatten(1, (-1, 32))):
            exponent = (blocks.abs().amax(-1, keepdim=True) / largest).log2().ceil().clamp(min=-126)
            both.append(_cast(blocks, 2**-exponent, dtype).flatten(1))
        return both
    amax = x.abs().max()
    if isinstance(recipe, DelayedScaling):
        state.amax_history[0, slot] = max(state.amax_history[0, slot], amax)
    cast = _cast(x, state.scale[slot] if state else largest / amax if amax else 1, dtype)
    return cast, cast.T


class _Gemm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, meta, gemm):
        recipe = ctx.recipe = FP8GlobalStateManager.recipe
        multiple = 32 if isinstance(recipe, MXFP8BlockScaling) else 16
        if any(size % multiple for size in (*x.shape, len(weight))):
            raise ValueError(f"FP8 execution needs multiples of {multiple}, not {x.shape} and {weight.shape}")
        (x_rows, x_columns), (w_rows, w_columns) = (
            _operand(tensor, recipe, recipe.fp8_format.value[0], meta.get("scaling_fwd"), 3 * gemm + slot)
            for slot, tensor in enumerate((x, weight))
        )
        ctx.save_for_backward(x_columns, w_columns)
        ctx.state, ctx.slot = meta.get("scaling_bwd"), 2 * gemm
        return x_rows @ w_rows.T

    @staticmethod
    def backward(ctx, g):
        x_columns, w_columns = ctx.saved_tensors
        g_rows, g_columns = _operand(g, ctx.recipe, ctx.recipe.fp8_format.value[1], ctx.state, ctx.slot)
        if ctx.state and ctx.slot == 0:
            ctx.state.update()
        return g_rows @ w_columns.T, g_columns @ x_columns.T, None, None


class Base(nn.Module):
    def __init__(self, **shapes):
        super().__init__()
        self.fp8_meta = {}
        for name, shape in shapes.items():
            self.register_parameter(name, shape and nn.Parameter(torch.full(shape, torch.nan)))

    def init_fp8_metadata(self, num_gemms=1):
        recipe = FP8GlobalStateManager.recipe
        if isinstance(recipe, DelayedScaling) and not self.fp8_meta:
            forward, backward = recipe.fp8_format.value
            self.fp8_meta["scaling_fwd"] = DelayedState(recipe, 3 * num_gemms, forward)
            self.fp8_meta["scaling_bwd"] = DelayedState(recipe, 2 * num_gemms, backward)
            FP8GlobalStateManager.delayed.add(self)

    def _linear(self, x, weight, bias, gemm=0):
        if not FP8GlobalStateManager.is_fp8_enabled():
            return F.linear(x, weight, bias)
        self.init_fp8_metadata(2 if hasattr(self, "fc1_weight") else 1)
        y = _Gemm.apply(x.flatten(0, -2), weight, self.fp8_meta, gemm).unflatten(0, x.shape[:-1])
        return y if bias is None else y + bias

    def _norm(self, x, eps):
        if self.layer_norm_bias is None:
            return F.rms_norm(x, x.shape[-1:], self.layer_norm_weight, eps)
        return F.layer_norm(x, x.shape[-1:], self.layer_norm_weight, self.layer_norm_bias, eps)


class Linear(Base):
    def __init__(self, in_features, out_features, *, bias=True, device="cuda"):
        super().__init__(weight=(out_features, in_features), bias=(out_features,) if bias else None)
        self.to(device)

    def forward(self, inp):
        return self._linear(inp, self.weight, self.bias)
