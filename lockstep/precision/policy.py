"""A precision as it was asked for, and the back end that a device gives it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import nn

from lockstep.core.errors import UserError
from lockstep.native.build import requested
from lockstep.precision import accumulators, matmuls
from lockstep.precision.casts import DELAYED, Cast
from lockstep.precision.context import QuantizerInputs
from lockstep.precision.delayed import Window
from lockstep.precision.half import HALVES, Half, LossScaling
from lockstep.precision.layer import QuantizedLayer
from lockstep.precision.recipes import RECIPES, Recipe, Rule, find_recipe, quantized_passes
from lockstep.precision.storage import Level

Scope = Callable[[QuantizerInputs], AbstractContextManager[None]]  # around one forward pass
# Hands a model's converted layers to a vendor. The last argument is whether its activations are captured.
Takeover = Callable[[nn.Module, Mapping[str, QuantizedLayer], bool], Scope]


@dataclass(frozen=True)
class Precision:
    half: Half | None = None  # for the whole model, or around the quantised matmuls
    recipe: Recipe | None = None
    include: tuple[str, ...] | None = None  # None is all layers but routers and adapters
    exclude: tuple[str, ...] = ()
    convolutions: bool | Literal["auto"] = "auto"
    attention: bool = False
    accumulator: str = "fp32"  # any other is a GPU's, and is emulated unless the back end is named
    grouped_kernel: bool = False  # whether experts go through torch's grouped FP8 matmul
    linear_only: bool = False  # converts only calls of an `nn.Linear` that has torch's `forward` and its own weight
    named_only: bool = False  # converts only the layers that format 2 did
    rules: tuple[Rule, ...] = ()
    window: Window = field(default_factory=Window)  # of delayed scaling
    level: Level | None = None
    stays_wide: bool = False  # the level rounds weights and gradients, which a sharding library keeps in fp32
    loss_scaling: LossScaling = field(default_factory=LossScaling)
    emulated: bool = False  # of the quantised matmuls if there are any, else of the 16-bit ones
    reason: str = ""  # why `auto` emulates
    kernel: str = field(default_factory=requested)  # what emulates quantised matmuls on a CPU
    vendor: str = ""  # the back end that takes the training steps, if it is none of ours
    takeover: Takeover | None = None
    overflowed: Callable[[], bool] | None = None  # since it was last asked, on a device that has no infinity

    @property
    def backend(self) -> str:
        return self.vendor or ("emulated" if self.emulated else "torch")

    @property
    def only_linear(self) -> bool:
        """Storage levels and vendors know no other layer."""
        return self.linear_only or bool(self.level or self.vendor)

    @property
    def matmuls(self) -> list[tuple[Cast, Cast]]:
        """The casts of every quantised matmul that the recipe or a rule may ask for."""
        found = list(quantized_passes(self.recipe).values()) if self.recipe else []
        for rule in self.rules:
            found += [casts for name, casts in quantized_passes(rule.precision).items() if name in rule.passes]
        return found

    @property
    def delayed(self) -> bool:
        """Whether any scales come from the amaxes of earlier steps."""
        return any(cast.scale == DELAYED for casts in self.matmuls for cast in casts)

    @property
    def stochastic(self) -> bool:
        return any(cast.is_random for casts in self.matmuls for cast in casts)

    def as_in_format_2(self) -> "Precision":
        """That of a stored training which has fewer layers than this would convert, and so goes on with them."""
        return replace(self, named_only=True, convolutions=self.convolutions is True)

    def on(self, device: torch.device, backend: str = "auto", stacked: bool = False) -> "Precision":
        """Settle the back end. `auto` emulates only what the device lacks; one that is named runs or is refused."""
        half = self.half
        slow = ""
        if half:
            slow = "" if has_half_matmuls(device, half.dtype) else f"this device has no {_name(half.dtype)} matmuls"
            # Around quantised matmuls a GPU keeps its own 16 bits, so that only those matmuls differ by back end.
            asked = backend == "emulated" and not (self.recipe and device.type == "cuda")
            emulate = asked or bool(slow and (backend == "auto" or self.recipe))
            half = replace(half, emulated=emulate, vmapped=stacked)
        if self.vendor:  # it takes the steps, and the passes that are left to this process are emulated
            return replace(self, half=half, emulated=True)
        if not self.recipe:
            return replace(self, half=half, emulated=bool(half and half.emulated), reason=slow)

        obstacle = self._accumulator_obstacle(device, backend) or self._obstacle(device, stacked)
        if backend == "torch" and obstacle:
            raise UserError(f"precision.backend=torch cannot run: {obstacle}. Use precision.backend=emulated.")
        if backend != "auto":
            return replace(self, half=half, emulated=backend == "emulated")
        reason = obstacle or ("" if device.type == "cuda" else "this device has no FP8 matmuls")
        return replace(self, half=half, emulated=bool(reason), reason=reason)

    def _accumulator_obstacle(self, device: torch.device, backend: str) -> str:
        """cuBLAS may split a sum, so even the accumulator's own GPU emulates it unless torch's matmul is asked for."""
        adder = accumulators.find_adder(self.accumulator)
        if adder and backend != "torch":
            return f"precision.accumulator={self.accumulator} is emulated by default"
        if adder and not adder.is_that_of(device):
            return f"this device does not add as precision.accumulator={self.accumulator} says"
        return ""

    def _obstacle(self, device: torch.device, stacked: bool) -> str:
        dtype = self.half.dtype if self.half else torch.float32
        found = [matmuls.obstacle(casts, device, dtype) for casts in self.matmuls]
        found.append("vmap cannot batch the scaled matmul over members" if stacked else "")
        return next(filter(None, found), "")


def precision_named(name: str | Recipe, device: torch.device) -> Precision:
    """What `precision=NAME` means when no key is changed. Its back end is not yet settled."""
    if name == "fp32":
        return Precision()
    if isinstance(name, str) and name in HALVES:
        scaling = LossScaling(2.0**16, dynamic=True) if HALVES[name].dtype == torch.float16 else LossScaling()
        return Precision(HALVES[name], loss_scaling=scaling)
    if isinstance(name, str) and name not in RECIPES:
        raise UserError(f"The precision must be one of fp32, {', '.join([*HALVES, *RECIPES])}, not {name!r}.")
    return Precision(HALVES["bf16"] if device.type == "cuda" else None, find_recipe(name))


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
