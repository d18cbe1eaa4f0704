"""BatchNorm over the samples of all ranks. torch's SyncBatchNorm runs on no CPU, and drops a subclass's `forward`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lockstep.core.errors import UserError
from lockstep.core.torch_private import BatchNormBase
from lockstep.core.world import World


def training_batch_norms(model: nn.Module) -> list[nn.Module]:
    """The layers whose output for a sample depends on the other samples of its pass."""
    return [m for m in model.modules() if isinstance(m, BatchNormBase) and (m.training or not m.track_running_stats)]


def synchronize(model: nn.Module, layers: Sequence[nn.Module], world: World) -> None:
    """In training, every rank must then call these layers of the model in the same order."""

    def meet_at(place: int) -> None:
        """A rank that skipped a layer would otherwise wait for ever, or add up the statistics of another."""
        highest, minus_lowest = world.max(torch.tensor([place, -place], dtype=torch.float64)).tolist()
        if highest != -minus_lowest:
            raise UserError(
                "The ranks have called different BatchNorm layers in one step, so those cannot be synchronised. "
                "To normalise over each rank's own samples, add train.sync_batchnorm=false."
            )

    def over_ranks(place: int, layer: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        def synchronized(*args: Any, **kwargs: Any) -> Any:
            if not layer.training:
                return forward(*args, **kwargs)
            meet_at(place)
            with _OverRanks(world):
                return forward(*args, **kwargs)

        return torch.compiler.disable(synchronized)

    for place, layer in enumerate(layers, 1):
        layer.forward = over_ranks(place, layer, layer.forward)
    model.register_forward_hook(lambda *_: meet_at(0) if model.training else None)


class _OverRanks(TorchFunctionMode):
    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _batch_norm(self.world, *args, **kwargs or {}) if func is F.batch_norm else func(*args, **kwargs or {})


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, world: World) -> Tensor:
        ctx.world = world
        return world.sum(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.world.sum(grad), None


def _batch_norm(
    world: World,
    inputs: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return F.batch_norm(inputs, running_mean, running_var, weight, bias, training, momentum, eps)
    wide = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    axes = [0, *range(2, inputs.ndim)]
    by_channel = (-1, *[1] * (inputs.ndim - 2))
    sums = _Sum.apply(torch.cat([wide.sum(axes), wide.new_full((1,), inputs[:, 0].numel())]), world)
    count = sums[-1].detach()
    mean = sums[:-1] / count
    centred = wide - mean.view(by_channel)
    variance = _Sum.apply(centred.square().sum(axes), world) / count
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean, momentum)
            running_var.lerp_(variance * count / (count - 1), momentum)
    factor = (variance + eps).rsqrt() * (1 if weight is None else weight)
    outputs = centred * factor.view(by_channel)
    return (outputs if bias is None else outputs + bias.view(by_channel)).to(inputs.dtype)
