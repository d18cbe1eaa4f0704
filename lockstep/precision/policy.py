"""A precision as it was asked for, and the back end that a device gives it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from lockstep.core.errors import UserError
from lockstep.precision.half import Half
from lockstep.precision.linear import Operands, QuantizedLinear
from lockstep.precision.loss_scale import LossScaling
from lockstep.precision.scaling import Recipe
from lockstep.precision.storage import Level

_CAPABILITIES = {"delayed": (8, 9), "current": (8, 9), "rowwise": (9, 0), "mx": (10, 0)}
CPU_HAS_ROWWISE = torch.__version__ >= "2.14"  # the oldest seen to have it; 2.9 does not

Scope = Callable[[Operands], AbstractContextManager[None]]  # around one forward pass
# Hands a model's converted layers to a vendor. The last argument is whether its activations are captured.
Takeover = Callable[[nn.Module, Mapping[str, QuantizedLinear], bool], Scope]


@dataclass(frozen=True)
class Precision:
    half: Half | None = None  # for the whole model, or around the quantised matmuls
    recipe: Recipe | None = None
    include: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = ()
    level: Level | None = None
    stays_wide: bool = False  # the level rounds weights and gradients, which a sharding library keeps in fp32
    loss_scaling: LossScaling = field(default_factory=LossScaling)
    emulated: bool = False  # of the quantised matmuls if there are any, else of the 16-bit ones
    reason: str = ""  # why `auto` emulates
    vendor: str = ""  # the back end that takes the training steps, if it is none of ours
    takeover: Takeover | None = None
    overflowed: Callable[[], bool] | None = None  # since it was last asked, on a device that has no infinity

    @property
    def backend(self) -> str:
        return self.vendor or ("emulated" if self.emulated else "torch")

    @property
    def delayed(self) -> bool:
        """Whether the scales come from the amaxes of earlier steps."""
        return self.recipe is not None and self.recipe.scaling == "delayed"

    def on(self, device: torch.device, backend: str = "auto", stacked: bool = False) -> "Precision":
        """Settle the back end. `auto` emulates only what the device lacks; one that is named runs or is refused."""
        half, slow = self.half, ""
        if half:
            slow = "" if has_half_matmuls(device, half.dtype) else f"this device has no {_name(half.dtype)} matmuls"
            emulate = backend == "emulated" or bool(slow and (backend == "auto" or self.recipe))
            half = replace(half, emulated=emulate, vmapped=stacked)
        if self.vendor:  # it takes the steps, and the passes that are left to this process are emulated
            return replace(self, half=half, emulated=True)
        if not self.recipe:
            return replace(self, half=half, emulated=bool(half and half.emulated), reason=slow)

        obstacle = self._obstacle(self.recipe, device, stacked)
        if backend == "torch" and obstacle:
            raise UserError(f"precision.backend=torch cannot run: {obstacle}. Use precision.backend=emulated.")
        if backend != "auto":
            return replace(self, half=half, emulated=backend == "emulated")
        reason = obstacle or ("" if device.type == "cuda" else "this device has no FP8 matmuls")
        return replace(self, half=half, emulated=bool(reason), reason=reason)

    def _obstacle(self, recipe: Recipe, device: torch.device, stacked: bool) -> str:
        if recipe.forward.dtype is None:
            return "four-bit matmuls are emulated on every device"
        if stacked:
            return "vmap cannot batch the scaled matmul over members"
        if device.type != "cuda":
            runs = recipe.per_tensor or (recipe.scaling == "rowwise" and CPU_HAS_ROWWISE)
            return "" if runs else "torch has no such matmul on this device"
        needed, found = _CAPABILITIES[recipe.scaling], torch.cuda.get_device_capability(device)
        if found < needed:
            return f"these matmuls need compute capability {needed[0]}.{needed[1]}, not {found[0]}.{found[1]}"
        if not recipe.per_tensor and not (self.half and self.half.dtype == torch.bfloat16):
            return "CUDA's row-wise and MX matmuls need precision.around=bf16"
        return ""


def has_half_matmuls(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the hardware multiplies in `dtype`. torch's fallback on other CPUs is 20 times slower than fp32."""
    if device.type == "cuda":
        return dtype == torch.float16 or torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "npu":
        return dtype == torch.float16 or torch.get_device_module(device).is_bf16_supported()
    if device.type == "mps":
        return True
    probe = "_is_avx512_bf16_supported" if dtype == torch.bfloat16 else "_is_amx_fp16_supported"
    return getattr(torch.cpu, probe, bool)()  # private, so a torch without it gets the emulation, which is always right


def _name(dtype: torch.dtype) -> str:
    return "bf16" if dtype == torch.bfloat16 else "fp16"
