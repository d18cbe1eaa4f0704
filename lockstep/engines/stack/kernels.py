"""Replacing some of a model's calls while it is vmapped: those that vmap makes slowly on a CPU, or not at all.

A vmap rule of our own costs a few milliseconds of Python in each step, so a small operation is left to torch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lockstep.core.torch_private import is_in_transform
from lockstep.engines.stack.attention import attention
from lockstep.engines.stack.channels_last import convolution, max_pool2d
from lockstep.engines.stack.noise import is_drawing
from lockstep.precision.half import OPEN_ATTENTION
from lockstep.precision.wrapper import PrecisionWrapper

FEWEST_BYTES = 2**18  # of a member's activations in a pass, below which none of its operations is large enough

_ATTENTION: dict[Any, Callable[..., Any]] = {F.scaled_dot_product_attention: attention}
_CHANNELS_LAST: dict[Any, Callable[..., Any]] = {
    F.conv1d: partial(convolution, 1),
    F.conv2d: partial(convolution, 2),
    F.max_pool2d: max_pool2d,
}


class StackKernels(TorchFunctionMode):
    """It stands back from autocast, which a precision of Lockstep's switches off once it has cast the operands."""

    def __init__(self, noisy: bool = False) -> None:
        """Dropout lays its mask out like its input, so a `noisy` model keeps the layout that it has alone."""
        super().__init__()
        self._kernels = _ATTENTION if noisy else _ATTENTION | _CHANNELS_LAST

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return OPEN_ATTENTION(*args, **kwargs)
        if func in self._kernels and (func is F.max_pool2d or not torch.is_autocast_enabled("cpu")):
            return self._kernels[func](*args, **kwargs)
        return func(*args, **kwargs)


def _within_vmap(network: nn.Module, run: Callable[[Callable[[], Any]], Any]) -> None:
    """Hand the network's vmapped passes to `run`. Outside vmap, it stays as it is."""
    plain = network.forward
    network.forward = lambda *arguments: run(partial(plain, *arguments)) if is_in_transform() else plain(*arguments)


def use_stack_kernels(network: nn.Module, noisy: bool) -> None:
    def run(forward: Callable[[], Any]) -> Any:
        with StackKernels(noisy or is_drawing.get()):
            return forward()

    _within_vmap(network, run)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Without the number of classes, the shape depends on the values."""
    if num_classes < 0:
        return F.one_hot(tensor)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter(-1, tensor.unsqueeze(-1), 1)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear((input1.unsqueeze(-1) * input2.unsqueeze(-2)).flatten(-2), weight.flatten(1), bias)


_Table = dict[Any, Callable[..., Any]]
_ALWAYS: _Table = {F.one_hot: _one_hot, torch._weight_norm: _weight_norm}
_IN_FP32: _Table = {F.bilinear: _bilinear}  # whose matmul a precision would round otherwise than it does alone
# Where each `forward` takes the hint that its mask is causal.
_HINTS = {nn.TransformerEncoder.forward: (3, "is_causal"), nn.TransformerDecoder.forward: (6, "tgt_is_causal")}


class _Rewrites(TorchFunctionMode):
    def __init__(self, table: _Table, weight: Tensor | None) -> None:
        super().__init__()
        self._table = table
        self._weight = weight

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._table.get(func, func)(*args, **(kwargs or {}))
        if func in (torch.zeros, torch.empty) and self._weight is not None:
            # The model may write into it, so every member needs its own. It gets that from being made like a weight.
            return self._weight.new_zeros(result.shape, dtype=result.dtype, device=result.device)
        return result


def _applying_the_mask(position: int, hint: str, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Without a hint, torch reads the mask's values to see whether a causal kernel could stand in for it."""
    if is_in_transform() and len(args) <= position and kwargs.get(hint) is None:
        return args, kwargs | {hint: False}
    return None


def _decomposed(predict: Callable[[], Any]) -> Any:
    """vmap has no rule for operations such as a GRU. Differentiating takes them apart, so a prediction pretends to."""
    return torch.func.grad(lambda zero: (zero, torch.no_grad()(predict)()), has_aux=True)(torch.zeros(()))[1]


def use_rewrites(network: PrecisionWrapper) -> None:
    """Write the common calls that vmap cannot take in operations that it can. This serves a stack on any device."""
    table = _ALWAYS if network.precision.half or network.precision.recipe else _ALWAYS | _IN_FP32
    for module in network.modules():
        if hint := _HINTS.get(type(module).forward):
            module.register_forward_pre_hook(partial(_applying_the_mask, *hint), with_kwargs=True)

    def run(forward: Callable[[], Any]) -> Any:
        with _Rewrites(table, next(network.parameters(), None)):
            return forward() if network.training else _decomposed(forward)

    _within_vmap(network, run)
