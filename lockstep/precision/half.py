"""16-bit training: autocast, apex's O2, their emulation, and the loss scale that keeps gradients above fp16's floor."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from lockstep.core.torch_private import BatchNormBase, grouped_mm
from lockstep.core.trees import tree_map

_MATMULS = {
    *(F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
    *(F.scaled_dot_product_attention, torch.matmul, torch.mm, torch.bmm, torch.addmm, torch.baddbmm, torch.einsum),
    *(Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm),
}

# A mode is off inside a function that it intercepts. This copy is not intercepted, so the mode sees its matmuls.
OPEN_ATTENTION = FunctionType(
    F.multi_head_attention_forward.__code__,
    vars(F) | {"has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)
_SMALLEST, _LARGEST = 1.0, 2.0**24


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


@dataclass(frozen=True)
class Half:
    dtype: torch.dtype
    whole_model: bool = False  # apex's O2: weights and inputs are cast, BatchNorm excepted, in place of autocast
    emulated: bool = False
    vmapped: bool = False
    casts_weights: bool = True  # of a whole model, unless FSDP2 gathers them in 16 bits


HALVES = {
    "bf16": Half(torch.bfloat16),
    "bf16_o2": Half(torch.bfloat16, whole_model=True),
    "fp16": Half(torch.float16),
    "fp16_o2": Half(torch.float16, whole_model=True),
}


class _ExplicitCasts(TorchFunctionMode):
    """Rounds the operands and the result of every matmul. Emulation multiplies in fp32, as accumulators do.

    Everything else runs in the real 16-bit type, and the casts round the gradients on the way back. vmap needs this on
    any hardware: its rules for biases, attention and BatchNorm mix up the types that autocast gives them.
    """

    def __init__(self, half: Half, device_type: str) -> None:
        super().__init__()
        self.half = half
        self.device_type = device_type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        dtype = self.half.dtype
        if func is F.multi_head_attention_forward:
            with self:
                return OPEN_ATTENTION(*args, **kwargs)
        if func is F.batch_norm:
            return func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        if func is F.layer_norm and self.device_type == "cpu" and args[0].dtype == dtype:
            # The CPU's kernel would add up the weight's gradient in 16 bits, and lose a quarter of it.
            wide, named = tree_map(lambda a: a.float() if _is_float(a) else a, (args, kwargs))
            return func(*wide, **named).to(dtype)
        is_grouped = func is grouped_mm and args[0].dtype == dtype  # which autocast leaves alone
        if not (is_grouped or (func in _MATMULS and self._in_half(args))):
            return func(*args, **kwargs)
        working = torch.float32 if self.half.emulated else dtype

        def rounded(value: Any) -> Any:
            return value.to(dtype).to(working) if _is_float(value) else value

        with torch.autocast(self.device_type, enabled=False):
            return func(*map(rounded, args), **{key: rounded(value) for key, value in kwargs.items()}).to(dtype)

    def _in_half(self, args: Any) -> bool:
        """Not where the model has switched autocast off to compute in fp32."""
        narrow = any(_is_float(value) and value.dtype == self.half.dtype for value in args)
        return narrow or torch.is_autocast_enabled(self.device_type)


class HalfScope:
    """Makes a model run in 16 bits, from whichever of its modules is called first.

    That is the model itself, except when activation checkpointing calls a block again during the backward pass.
    """

    def __init__(self, model: nn.Module, half: Half, device_type: str) -> None:
        self.half = half
        self.device_type = device_type
        self.entered = False
        for module in model.modules():
            module.forward = ScopedForward(self, module).run


class ScopedForward:
    """Its `run` stands in for a module's `forward`, and opens the scope around that unless it is open.

    The compiler would tell callable objects apart by their identity, and so compile like blocks anew.
    """

    def __init__(self, scope: HalfScope, module: nn.Module) -> None:
        self.forward: Callable[..., Any] = module.forward
        self._scope = scope
        self._module = module
        self._cast_names = [
            f"{prefix}.{name}".lstrip(".")
            for prefix, child in module.named_modules()
            if scope.half.casts_weights and not isinstance(child, BatchNormBase)
            for name, _ in child.named_parameters(recurse=False)
        ]

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        scope = self._scope
        if scope.entered:
            return self.forward(*args, **kwargs)
        half = scope.half
        device_type = scope.device_type
        explicit = half.emulated or half.vmapped or (half.whole_model and device_type == "cpu")
        scope.entered = True
        try:
            with _ExplicitCasts(half, device_type) if explicit else nullcontext():
                if half.whole_model:
                    weights = dict(self._module.named_parameters(remove_duplicate=False))
                    cast = {name: weights[name].to(half.dtype) for name in self._cast_names}
                    args, kwargs = tree_map(lambda a: a.to(half.dtype) if _is_float(a) else a, (args, kwargs))
                    return functional_call(self._module, cast, args, kwargs, tie_weights=False)
                with torch.autocast(device_type, half.dtype, cache_enabled=False):
                    return self.forward(*args, **kwargs)
        finally:
            scope.entered = False


class LossScale(NamedTuple):
    value: Tensor
    clean_steps: Tensor  # since the last overflow or growth
    overflows: Tensor  # since the last growth


@dataclass(frozen=True)
class LossScaling:
    """A static scale never skips a step. A dynamic one skips every step that overflows.

    It halves from the `hysteresis`-th overflow since it last grew, and doubles after `growth_interval` clean steps.
    """

    initial: float = 1.0
    dynamic: bool = False
    growth_interval: int = 2000
    hysteresis: int = 1

    @property
    def enabled(self) -> bool:
        return self.dynamic or self.initial != 1

    def start(self, device: torch.device) -> LossScale:
        value = torch.tensor(self.initial, dtype=torch.float32, device=device)
        return LossScale(value, *(torch.zeros((), dtype=torch.int64, device=device) for _ in range(2)))

    def survives(self, scale: LossScale, finite: Tensor) -> Tensor:
        """Whether training can go on: the gradients are finite, or a smaller scale may yet make them so."""
        return finite | (scale.value > _SMALLEST) if self.dynamic else finite

    def after(self, scale: LossScale, finite: Tensor) -> LossScale:
        clean_steps = (scale.clean_steps + 1) * finite
        overflows = scale.overflows + ~finite
        grow = clean_steps >= self.growth_interval
        shrink = ~finite & (overflows >= self.hysteresis)
        value = torch.where(grow, scale.value * 2, torch.where(shrink, scale.value / 2, scale.value))
        return LossScale(value.clamp(_SMALLEST, max(_LARGEST, self.initial)), clean_steps * ~grow, overflows * ~grow)
