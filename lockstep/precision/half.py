"""16-bit training: autocast, apex's O2, and their emulation where the hardware has no 16-bit products."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

_PRODUCTS = {
    *(F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
    *(F.scaled_dot_product_attention, torch.matmul, torch.mm, torch.bmm, torch.addmm, torch.baddbmm, torch.einsum),
    *(Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm),
}


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


class _WideProducts(TorchFunctionMode):
    """Computes the products of 16-bit operands in fp32 and rounds the result, as the hardware's accumulators do.

    Everything else runs in the real 16-bit type, and the casts round the gradients on the way back.
    """

    def __init__(self, dtype: torch.dtype, device_type: str) -> None:
        super().__init__()
        self.dtype, self.device_type = dtype, device_type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS or not self._narrow(args):
            return func(*args, **kwargs)
        with torch.autocast(self.device_type, enabled=False):
            result = func(*[self._round(a) for a in args], **{key: self._round(a) for key, a in kwargs.items()})
        return result.to(self.dtype)

    def _narrow(self, args: Any) -> bool:
        return torch.is_autocast_enabled(self.device_type) or any(_is_float(a) and a.dtype == self.dtype for a in args)

    def _round(self, value: Any) -> Any:
        return value.to(self.dtype).float() if _is_float(value) else value


class _WideBatchNorm(TorchFunctionMode):
    """What the kernel does with 16-bit inputs and fp32 statistics, spelt out, since its vmap rule mixes up the types."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            return func(args[0].float(), *args[1:], **kwargs or {}).to(args[0].dtype)
        return func(*args, **kwargs or {})


@dataclass(frozen=True)
class Half:
    dtype: torch.dtype
    whole_model: bool = False  # apex's O2: weights and inputs are cast, BatchNorm excepted, in place of autocast
    emulated: bool = False
    vmapped: bool = False


class HalfScope:
    """Makes a model run in 16 bits, from whichever of its modules is called first.

    That is the model itself, except when activation checkpointing calls a block again during the backward pass.
    """

    def __init__(self, model: nn.Module, half: Half, device_type: str) -> None:
        self.half, self.device_type = half, device_type
        self.entered = False
        for module in model.modules():
            module.forward = self._scoped(module)

    def _scoped(self, module: nn.Module) -> Callable[..., Any]:
        forward, half = module.forward, self.half
        cast_names = [
            f"{prefix}.{name}".lstrip(".")
            for prefix, child in module.named_modules()
            if not isinstance(child, _BatchNorm)
            for name, _ in child.named_parameters(recurse=False)
        ]

        def scoped(*args: Any, **kwargs: Any) -> Any:
            if self.entered:
                return forward(*args, **kwargs)
            self.entered = True
            try:
                with (
                    _WideProducts(half.dtype, self.device_type) if half.emulated else nullcontext(),
                    _WideBatchNorm() if half.vmapped else nullcontext(),
                ):
                    if half.whole_model:
                        weights = dict(module.named_parameters(remove_duplicate=False))
                        cast = {name: weights[name].to(half.dtype) for name in cast_names}
                        args = tuple(a.to(half.dtype) if _is_float(a) else a for a in args)
                        return functional_call(module, cast, args, kwargs, tie_weights=False)
                    with torch.autocast(self.device_type, half.dtype, cache_enabled=False):
                        return forward(*args, **kwargs)
            finally:
                self.entered = False

        return scoped
