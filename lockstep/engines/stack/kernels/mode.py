"""Handing a model's calls to these kernels, while it is vmapped."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from lockstep.core.torch_private import is_in_transform
from lockstep.engines.stack.kernels.attention import attention
from lockstep.engines.stack.kernels.convolution import convolution
from lockstep.engines.stack.kernels.pooling import max_pool2d
from lockstep.engines.stack.noise import is_drawing
from lockstep.precision.half import OPEN_ATTENTION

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


def use_stack_kernels(network: nn.Module, noisy: bool) -> None:
    """Outside vmap, the network stays as it is."""
    plain = network.forward

    def forward(*arguments: Any) -> Any:
        if not is_in_transform():
            return plain(*arguments)
        with StackKernels(noisy or is_drawing.get()):
            return plain(*arguments)

    network.forward = forward
