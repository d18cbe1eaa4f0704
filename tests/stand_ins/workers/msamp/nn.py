import torch

from msamp.common.dtype import Dtypes
from msamp.common.tensor import ScalingMeta, ScalingTensor

E4M3, E5M2 = Dtypes.kfloat8_e4m3, Dtypes.kfloat8_e5m2


class _Gemm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer, needs_grad):
        ctx.layer = layer
        ctx.x, ctx.w = x.cast(E4M3, layer.scaling_metas["input"]).float(), layer.weight.cast(E4M3).float()
        return ctx.x @ ctx.w.T

    @staticmethod
    def backward(ctx, g):
        weight, g = ctx.layer.weight, g.cast(E5M2, ctx.layer.scaling_metas["ograd"]).float()
        weight.grad = (g.T @ ctx.x + (0 if weight.grad is None else weight.grad.float())).cast(E4M3)
        return g @ ctx.w, None, None


class FP8Linear(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self._parameters["weight"], self.bias = linear.weight.cast(Dtypes.kfloat16), linear.bias
        self.scaling_metas = {
            "input": ScalingMeta(E4M3, 16),
            "wgrad": ScalingMeta(E4M3),
            "ograd": ScalingMeta(E5M2, 16),
        }

    def forward(self, input):
        y = _Gemm.apply(input.flatten(0, -2), self, torch.empty(0, requires_grad=True)).unflatten(0, input.shape[:-1])
        return y + (0 if self.bias is None else self.bias)


def clip_grad_norm_(parameters, max_norm):
    weights = [weight for weight in parameters if weight.grad is not None]
    norm = torch.stack([weight.grad.float().norm() for weight in weights]).norm()
    for weight in weights:
        grad = weight.grad.meta.scale_inv if isinstance(weight.grad, ScalingTensor) else weight.grad
        grad *= min(1, max_norm / (norm + 1e-6))
