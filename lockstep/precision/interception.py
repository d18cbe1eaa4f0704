"""Quantising the matmuls inside a `forward` that is not ours, which runs unchanged but for them.

It runs under a torch function mode. That also closes the fused paths which torch's attention and transformer layers
take in evaluation, since they stand back from any such mode.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lockstep.core.torch_private import autograd_context, despite_side_effects
from lockstep.precision.half import OPEN_ATTENTION
from lockstep.precision.layer import QuantizedLayer

_CONVOLUTIONS = {F.conv1d, F.conv2d, F.conv3d}
_MATMULS = {torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__, Tensor.mm}
# What these make of a weight is still that weight, or a part of it.
_VIEWS = {
    *(Tensor.T.__get__, Tensor.mT.__get__, Tensor.t, Tensor.transpose, Tensor.chunk, Tensor.split),  # type: ignore[attr-defined]
    *(Tensor.to, Tensor.type_as, Tensor.float, Tensor.contiguous),
}


class InterceptedForward:
    """Stands in for a module's `forward`, which uses the weights of these layers: its own, or those of submodules."""

    def __init__(self, module: nn.Module, layers: Sequence[QuantizedLayer]) -> None:
        self.module = module
        self.layers = layers
        self.replaced = vars(module).get("forward")  # another library's stand-in, if there was one

    def as_forward(self) -> Callable[..., Any]:
        """The compiler would tell callable objects apart by their identity, and so compile like blocks anew."""
        forward = partial(self.__call__)
        # Under this name `inspect.signature` finds the original.
        vars(forward)["__wrapped__"] = self.replaced or partial(type(self.module).forward, self.module)
        return forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return despite_side_effects(self._run, args, kwargs)

    def _run(self, args: Any, kwargs: Any) -> Any:
        with _Interception(self.module, self.layers):
            if self.replaced is not None:
                return self.replaced(*args, **kwargs)
            return type(self.module).forward(self.module, *args, **kwargs)


class _Interception(TorchFunctionMode):
    def __init__(self, module: nn.Module, layers: Sequence[QuantizedLayer]) -> None:
        super().__init__()
        self._own = [layer for layer in layers if layer.module is module]
        self._weights = [(layer.stored_weight(), layer) for layer in layers]
        self._context = None if torch.compiler.is_compiling() else autograd_context()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return OPEN_ATTENTION(*args, **kwargs)
        if func is F.linear or func in _CONVOLUTIONS:
            weight = args[1] if len(args) > 1 else kwargs["weight"]
            if (layer := self._layer_of(weight) or self._derived(weight)) and weight.ndim > 1:
                return (layer.linear if func is F.linear else layer.convolution)(*args, **kwargs)
        elif func in _MATMULS and len(args) == 2 and not kwargs:
            if (layer := self._layer_of(args[1])) and args[1].ndim == 2:
                return layer.linear(args[0], args[1].T)
            if (layer := self._layer_of(args[0])) and args[0].ndim == 2 and args[1].ndim > 1:
                return layer.linear(args[1].mT, args[0]).mT.contiguous()
        elif func is torch.addmm and len(args) == 3 and not kwargs and (layer := self._layer_of(args[2])):
            return layer.linear(args[1], args[2].T, args[0])
        elif func is Tensor.unflatten:  # attention calls it, and torch 2.11 cannot compile the method from here
            return torch.unflatten(*args, **kwargs)
        result = func(*args, **kwargs)
        if func in _VIEWS and (layer := self._layer_of(args[0])):
            self._weights += [(part, layer) for part in (result if isinstance(result, tuple | list) else [result])]
        return result

    def _layer_of(self, tensor: Tensor) -> QuantizedLayer | None:
        for weight, layer in self._weights:
            if weight is tensor:
                return layer if self._is_safe() else None
        return None

    def _derived(self, weight: Tensor) -> QuantizedLayer | None:
        """A module with one weight may mask, standardise or parametrise it on the way to its matmul."""
        if len(self._own) != 1 or isinstance(weight, nn.Parameter) or not self._is_safe():
            return None
        stored = self._own[0].stored_weight()
        return self._own[0] if stored is None or stored.shape == weight.shape else None

    def _is_safe(self) -> bool:
        """Not inside a checkpointed function or an autograd Function, whose backward pass runs without this mode."""
        return self._context is None or self._context == autograd_context()
