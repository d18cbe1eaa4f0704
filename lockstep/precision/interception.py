"""Finding a weight's matmuls by running the model, and quantising them. All else in its `forward` runs unchanged.

Each module that holds a converted weight runs under a torch function mode, which knows the weight when it reaches a
matmul, wherever that is called. The mode also closes the fused paths which torch's attention and transformer layers
take in evaluation, since they stand back from any such mode.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lockstep.core.torch_private import autograd_context, despite_side_effects, only_inlined, pop_mode, push_mode
from lockstep.precision.half import OPEN_ATTENTION
from lockstep.precision.layer import QuantizedLayer

LAYERS = "_lockstep_layers"  # the attribute of a module that lists the converted layers in it, its own first

_CONVOLUTIONS = {F.conv1d, F.conv2d, F.conv3d}
_MATMULS = {torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__, Tensor.mm}
# What these make of a weight is still that weight, or a part of it.
_VIEWS = {
    *(Tensor.T.__get__, Tensor.mT.__get__, Tensor.t, Tensor.transpose, Tensor.chunk, Tensor.split),  # type: ignore[attr-defined]
    *(Tensor.to, Tensor.type_as, Tensor.float, Tensor.contiguous),
}
_WATCHED = {F.linear, torch.addmm, F.multi_head_attention_forward, *_CONVOLUTIONS, *_MATMULS, *_VIEWS}


def own_layers(module: nn.Module) -> list[QuantizedLayer]:
    """The converted layers whose weights the module itself holds."""
    return [layer for layer in vars(module).get(LAYERS, ()) if layer.module is module]


def intercepting_forward(module: nn.Module) -> Callable[..., Any]:
    """A stand-in for the module's `forward`. It holds only the module, so that like blocks share a compiled graph."""
    replaced = vars(module).get("forward")  # another library's stand-in, if there is one
    forward = partial(_run, module, replaced)
    # Under this name `inspect.signature` finds the original.
    vars(forward)["__wrapped__"] = replaced or partial(type(module).forward, module)
    return forward


@only_inlined(calls_too=False)
def _run(module: nn.Module, replaced: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    forward = replaced or partial(type(module).forward, module)
    if torch.compiler.is_compiling():
        return despite_side_effects(_run_traced, module, forward, args, kwargs)
    outer = pop_mode(_Interception)  # so that an operation passes through only one of them
    try:
        with _Interception(module, outer):
            return forward(*args, **kwargs)
    finally:
        if outer:
            push_mode(outer)


def _run_traced(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with _Interception(module, None):
        return forward(*args, **kwargs)


class _Interception(TorchFunctionMode):
    @only_inlined(calls_too=True)
    def __init__(self, module: nn.Module, outer: "_Interception | None") -> None:
        super().__init__()
        self._module = module
        self._outer = outer  # which knows a weight that this module is given as an argument
        self._weights = [(layer.stored_weight(), layer) for layer in vars(module).get(LAYERS, ())]
        self._context = None if torch.compiler.is_compiling() else autograd_context()

    @only_inlined(calls_too=True)
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.unflatten:  # attention calls it, and the compiler fails on the method from here
            return torch.unflatten(*args, **kwargs)
        if func not in _WATCHED:
            return func(*args, **kwargs)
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
        result = func(*args, **kwargs)
        if func in _VIEWS and args[0].ndim == 2 and (layer := self._layer_of(args[0])):
            self._weights += [(part, layer) for part in (result if isinstance(result, tuple | list) else [result])]
        return result

    def _layer_of(self, tensor: Tensor) -> QuantizedLayer | None:
        base = tensor._base  # by which a view is known where no mode saw it made, as the compiler's `.T`
        for weight, layer in self._weights:
            if weight is not None and (weight is tensor or weight is base):
                return layer if self._is_safe() else None
        return self._outer._layer_of(tensor) if self._outer else None

    def _derived(self, weight: Tensor) -> QuantizedLayer | None:
        """A module may mask, standardise or parametrise its weight on the way to the matmul."""
        own = [(layer.stored_weight(), layer) for layer in own_layers(self._module)]
        fitting = [layer for stored, layer in own if stored is None or stored.shape == weight.shape]
        if len(fitting) != 1 or isinstance(weight, nn.Parameter) or not self._is_safe():
            return None
        return None if any(weight is other for other in self._module.parameters()) else fitting[0]

    def _is_safe(self) -> bool:
        """Not inside a checkpointed function or an autograd Function, whose backward pass runs without this mode."""
        return torch.compiler.is_compiling() or self._context in (None, autograd_context())
