"""Finding a weight's matmuls by running the model, and quantising them. All else in its `forward` runs unchanged.

Each module that holds a converted weight runs under a torch function mode, which knows the weight when it reaches a
matmul, wherever that is called. The mode also closes the fused paths which torch's attention and transformer layers
take in evaluation, since they stand back from any such mode.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from lockstep.core.torch_private import (
    autograd_context,
    despite_side_effects,
    grouped_mm,
    never_compiled,
    only_inlined,
    pop_mode,
    push_mode,
    show_grouped_mm_to_modes,
)
from lockstep.precision import experts
from lockstep.precision.attention import attend
from lockstep.precision.experts import Weight
from lockstep.precision.half import OPEN_ATTENTION
from lockstep.precision.layer import QuantizedLayer

LAYERS = "_lockstep_layers"  # the attribute of a module that lists the converted layers in it, its own first
PRODUCTS = "_lockstep_attention"  # the one that has attention's two layers, with None for one that is spared


def _named(*names: str) -> set[Any]:
    """The functions and the tensor's methods of these names."""
    return {getattr(owner, name) for owner in (torch, Tensor) for name in names if callable(getattr(owner, name, None))}


_CONVOLUTIONS = {F.conv1d, F.conv2d, F.conv3d}
_MATMULS = _named("matmul", "__matmul__", "mm", "bmm")
_BIASED_MATMULS = _named("addmm", "baddbmm")
_GROUPED_MATMULS = {grouped_mm}
# What these make of a weight is still that weight, or a part of it.
_COPIES = _named("to", "type", "type_as", "float", "bfloat16", "half", "contiguous", "clone")
_VIEWS = {
    *(Tensor.T.__get__, Tensor.mT.__get__),  # type: ignore[attr-defined]
    *_named("t", "transpose", "swapaxes", "swapdims", "permute", "movedim", "expand", "expand_as", "detach"),
    *_named("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *_named("select", "narrow", "unbind", "chunk", "split", "split_with_sizes", "tensor_split"),
}
_DERIVING = _COPIES | _VIEWS | _named("__getitem__", "index_select")
_MULTIPLYING = {F.linear, torch.einsum, *_CONVOLUTIONS, *_MATMULS, *_BIASED_MATMULS, *_GROUPED_MATMULS}


def watch_other_libraries() -> None:
    """transformers has a grouped matmul of its own, which exists once one of its mixtures of experts does."""
    if hasattr(torch.ops.transformers, "grouped_mm_fallback"):
        for watched in (_GROUPED_MATMULS, _MULTIPLYING):
            watched.add(torch.ops.transformers.grouped_mm_fallback)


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
    show_grouped_mm_to_modes()
    if _computed_stacks(module):
        return _run_with_computed_stacks(module, forward, args, kwargs)
    if torch.compiler.is_compiling():
        return despite_side_effects(_run_traced, module, forward, args, kwargs)
    return _run_eagerly(module, forward, args, kwargs)


def _computed_stacks(module: nn.Module) -> list[QuantizedLayer]:
    """Its experts that are parametrised, as they are while PEFT adds adapters to them."""
    return [layer for layer in own_layers(module) if layer.matrices > 1 and layer.stored_weight() is None]


@never_compiled
def _run_with_computed_stacks(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with parametrize.cached():  # so that every access gives the tensor which the interception knows
        return _run_eagerly(module, forward, args, kwargs)


@only_inlined(calls_too=False)
def _run_eagerly(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    outer = pop_mode(_Interception)  # so that an operation passes through only one of them
    try:
        with _Interception(module, outer, [*args, *kwargs.values()]):
            return forward(*args, **kwargs)
    finally:
        if outer:
            push_mode(outer)


@contextmanager
def as_when_recomputed() -> Iterator[None]:
    """Around a compiled block. A checkpoint recomputes it without the enclosing mode, and must find the same graph."""
    outer = pop_mode(_Interception)
    if outer and outer._is_safe():
        push_mode(outer)
        outer = None
    try:
        yield
    finally:
        if outer:
            push_mode(outer)


def _run_traced(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with _Interception(module, None, []):
        return forward(*args, **kwargs)


class _Interception(TorchFunctionMode):
    @only_inlined(calls_too=True)
    def __init__(self, module: nn.Module, outer: "_Interception | None", arguments: list[Any]) -> None:
        super().__init__()
        self._module = module
        self._outer = outer  # which knows the weights of the enclosing modules
        stored = [(layer.stored_weight(), layer) for layer in vars(module).get(LAYERS, ())]
        stored += [(getattr(module, layer.attribute), layer) for layer in _computed_stacks(module)]
        self._weights = [_whole(tensor, layer) for tensor, layer in stored if tensor is not None]
        self._note([outer._find(each) for each in arguments if outer is not None and isinstance(each, Tensor)])
        self._context = None if torch.compiler.is_compiling() else autograd_context()

    @only_inlined(calls_too=True)
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.unflatten:  # attention calls it, and the compiler fails on the method from here
            func = torch.unflatten
        if func in _DERIVING and args:
            result = func(*args, **kwargs)
            if weight := self._find(args[0]):
                self._note(_made_of(weight, func, args, result))
            return result
        if func in _MULTIPLYING and (product := self._multiply(func, args, kwargs)) is not None:
            return product
        if func is F.multi_head_attention_forward:
            with self:
                return OPEN_ATTENTION(*args, **kwargs)
        if func is F.scaled_dot_product_attention and (products := vars(self._module).get(PRODUCTS)):
            if any(products) and self._is_safe() and all(map(_has_values, args[:3])):
                return attend(products, *args, **kwargs)
            if torch.compiler.is_compiling():  # where the modes of the enclosing modules would take it for theirs
                return torch.ops.aten.scaled_dot_product_attention(*args, **kwargs)
        return func(*args, **kwargs)

    def _note(self, found: list[Weight | None]) -> None:
        self._weights += [weight for weight in found if weight is not None]  # torch 2.11 cannot compile `filter`

    def _multiply(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        """The quantised result, if an operand is a weight."""
        if func is F.linear or func in _CONVOLUTIONS:
            tensor = args[1] if len(args) > 1 else kwargs["weight"]
            if not (weight := self._find(tensor) or self._derived(tensor)) or tensor.ndim < 2:
                return None
            return _linear(weight, *args, **kwargs) if func is F.linear else weight.layer.convolution(*args, **kwargs)
        if func in _GROUPED_MATMULS:
            return self._grouped(*args, **kwargs)
        if func is torch.einsum:
            operands = args[1] if isinstance(args[1], list | tuple) else args[1:]
            for position in (1, 0) if isinstance(args[0], str) and len(operands) == 2 else ():
                if (weight := self._find(operands[position])) and weight.layer.is_batched_too:
                    return experts.einsum(args[0], operands[1 - position], weight, position)
        elif func in _MATMULS and len(args) == 2 and not kwargs:
            return self._matmul(*args)
        elif func in _BIASED_MATMULS and len(args) == 3 and not kwargs:
            product = self._matmul(*args[1:])
            return None if product is None else product + args[0].to(product.dtype)
        return None

    def _matmul(self, left: Tensor, right: Tensor) -> Tensor | None:
        if (weight := self._find(right)) and (right.ndim == 2 or (_is_batch(weight) and left.ndim > 1)):
            return experts.matmul(left, weight, right)
        if (weight := self._find(left)) and (left.ndim == 2 or _is_batch(weight)) and right.ndim > 1:
            return experts.matmul(right.mT, weight, left.mT).mT.contiguous()
        return None

    def _grouped(
        self, x: Tensor, matrices: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
    ) -> Tensor | None:
        weight = self._find(matrices)
        if not (weight and _is_batch(weight)) or bias is not None:
            return None
        product = experts.matmul(x, weight, matrices) if offs is None else experts.grouped(x, weight, matrices, offs)
        return product.to(out_dtype or x.dtype)

    def _find(self, tensor: Tensor) -> Weight | None:
        base = tensor._base  # by which a view is known where no mode saw it made, as the compiler's `.T`
        viewed = None
        for weight in self._weights:
            if weight.tensor is tensor:
                return weight if self._is_safe() else None
            if weight.tensor is base and self._is_safe():
                viewed = weight
        if viewed:
            return viewed.viewed(tensor)
        if torch.compiler.is_compiling() and not isinstance(tensor if base is None else base, nn.Parameter):
            return None  # a look outside would tie the graph to this block, and its like would be compiled anew
        return self._outer._find(tensor) if self._outer else None

    def _derived(self, tensor: Tensor) -> Weight | None:
        """A module may mask, standardise or parametrise its weight on the way to the matmul."""
        own = [(layer.stored_weight(), layer) for layer in own_layers(self._module) if layer.matrices == 1]
        fitting = [layer for stored, layer in own if stored is None or stored.shape == tensor.shape]
        if len(fitting) != 1 or isinstance(tensor, nn.Parameter) or not self._is_safe():
            return None
        return None if any(tensor is other for other in self._module.parameters()) else Weight(tensor, fitting[0], 0)

    def _is_safe(self) -> bool:
        """Not inside a checkpointed function or an autograd Function, whose backward pass runs without this mode."""
        return torch.compiler.is_compiling() or self._context in (None, autograd_context())


def _whole(tensor: Tensor, layer: QuantizedLayer) -> Weight:
    return Weight(tensor, layer, range(layer.matrices) if layer.matrices > 1 else 0)


def _made_of(weight: Weight, func: Any, args: Any, result: Any) -> list[Weight | None]:
    if func in _COPIES:
        return [Weight(result, weight.layer, weight.experts)] if isinstance(result, Tensor) else []
    if func in _VIEWS:
        return [weight.viewed(part) for part in (result if isinstance(result, tuple | list) else [result])]
    if func is Tensor.__getitem__:
        return [weight.indexed(args[1], result)]
    return [weight.indexed(args[2], result)] if len(args) == 3 and args[1] == 0 else []


def _is_batch(weight: Weight) -> bool:
    return weight.tensor.ndim == 3 and weight.layer.is_batched_too


def _linear(found: Weight, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return found.linear(input, weight, bias)


def _has_values(tensor: Tensor) -> bool:
    return not (tensor.is_nested or tensor.is_meta) and tensor.numel() > 0
