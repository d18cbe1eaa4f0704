"""How coarsely a script rounds, and two ways to change what it computes: by a rounding error, and without dropout."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .digests import is_sharded
from .watch import uncompiled

FP32, TF32 = 2.0**-24, 2.0**-11


def roundoff_of(dtype: torch.dtype) -> float:
    """The largest relative error of rounding to a type. A record holds fp32, so none counts as finer than that."""
    return max(FP32, torch.finfo(dtype).eps / 2) if dtype.is_floating_point and dtype.itemsize > 1 else FP32


class Roundoff:
    """The coarsest rounding that the script has been seen to use."""

    def __init__(self) -> None:
        self.value = FP32
        enter = torch.autocast.__enter__

        # Dynamo enters the context itself while it compiles, so this also sees one that is inside a graph.
        @uncompiled
        def __enter__(context: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling() and context._enabled:
                self.note(context.fast_dtype)
            return enter(context)

        torch.autocast.__enter__ = __enter__  # type: ignore[method-assign]

    def note(self, dtype: torch.dtype) -> None:
        self.value = max(self.value, roundoff_of(dtype))

    def note_layers(self, layers: Iterable[nn.Module]) -> None:
        """On a GPU, convolutions and recurrent layers use TF32 by default, and other matmuls if the script says so."""
        backends: Any = torch.backends
        for layer in layers:
            if any(parameter.is_cuda for parameter in layer.parameters(recurse=False)):
                backend = backends.cudnn.conv if isinstance(layer, nn.modules.conv._ConvNd) else backends.cuda.matmul
                backend = backends.cudnn.rnn if isinstance(layer, nn.RNNBase) else backend
                if backend.fp32_precision == "tf32":
                    self.value = max(self.value, TF32)

    def note_gradient(self, values: Tensor) -> None:
        """Many different values that all fit 16 bits were rounded to them, as by DDP's compression hooks."""
        some = values[:512].float()
        for dtype in (torch.float16, torch.bfloat16):
            if torch.equal(some.to(dtype).float(), some) and len(some.unique()) > 100:
                self.note(dtype)


class Perturbation:
    """Multiplies each weight by 1 + size * u, where u is uniform in [-1, 1] and the same on every rank."""

    def __init__(self, size: float) -> None:
        self._size = size
        self._generator = torch.Generator("cpu").manual_seed(0)

    def apply(self, parameter: Any) -> None:
        values = parameter.data.to_local() if is_sharded(parameter) else parameter.data
        if values.is_floating_point() and values.itemsize > 1:
            factors = torch.empty(values.shape, device="cpu").uniform_(-1, 1, generator=self._generator)
            values.copy_(factors.to(values.device).mul_(self._size).add_(1).mul_(values))


def switch_off_dropout() -> None:
    """Modules keep their settings, so that those can still be compared."""

    def without_probability(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda input, p=0.0, *args, **kwargs: function(input, 0.0, *args, **kwargs)

    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"):
        setattr(F, name, without_probability(getattr(F, name)))
    attention = F.scaled_dot_product_attention
    multi_head: Callable[..., Any] = F.multi_head_attention_forward

    def attend(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, *rest: Any, **more: Any
    ) -> Any:
        return attention(query, key, value, attn_mask, 0.0, *rest, **more)

    def attend_with_heads(*args: Any, **kwargs: Any) -> Any:
        return multi_head(*args[:10], 0.0, *args[11:], **kwargs) if len(args) > 10 else multi_head(*args, **kwargs)

    def recurrent(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: function(*(0.0 if isinstance(argument, float) else argument for argument in args))

    F.scaled_dot_product_attention, F.multi_head_attention_forward = attend, attend_with_heads
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        setattr(torch._VF, name, recurrent(getattr(torch._VF, name)))
