"""A converted layer: one weight, whose linear maps and convolutions go through the quantised matmul."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep.core.autocast import autocast_dtype
from lockstep.core.errors import UserError
from lockstep.core.torch_private import without_torch_functions
from lockstep.precision.arithmetic import Arithmetic, Scaling
from lockstep.precision.casts import DELAYED
from lockstep.precision.context import QuantizerContext
from lockstep.precision.functions import PackedMatmul, QuantizedMatmul, Widen
from lockstep.precision.layer_names import ATTENTION, MULTIPLYING, layer_name
from lockstep.precision.recipes import Recipe, casts_of

_PLAIN = Arithmetic(Recipe(), "emulated")


class Site(NamedTuple):
    """Where a layer's weight lies."""

    module: nn.Module
    path: str
    attribute: str
    matrices: int = 1  # in a stack, one for each expert
    is_batched_too: bool = True  # whether an einsum or a bmm with it is converted, which in format 2 none was


class QuantizedLayer:
    """It holds no tensor: the weight stays with its module, where optimizers, FSDP2 and `functional_call` find it."""

    def __init__(self, site: Site, first_row: int, phases: Sequence[Arithmetic], context: QuantizerContext) -> None:
        self.module, path, self.attribute, self.matrices, self.is_batched_too = site
        self.name = layer_name(self.module, path, self.attribute)
        self.weight_name = f"{path}.{self.attribute}".lstrip(".")
        # Any other module's matrix may be a mere table.
        self.is_certain = isinstance(self.module, MULTIPLYING) and self.attribute not in ATTENTION
        self.index = first_row  # among the scales, keys and readings, which have a row for each matrix
        self.phases = tuple(phases)
        self.context = context
        self._slots = [context.slot(row) for row in self.rows]
        self.grouped_rules: Sequence[str | None] = [None] * len(phases)  # of the grouped kernel, where it is used
        self.packed = False  # whether a storage level has taken the weight away
        self.recipes = [arithmetic.recipe for arithmetic in phases]
        casts = [cast for recipe in self.recipes for _, cast in casts_of(recipe)]
        self._delayed = any(cast.scale == DELAYED for cast in casts)
        self._stochastic = any(cast.is_random for cast in casts)

    @property
    def rows(self) -> range:
        return range(self.index, self.index + self.matrices)

    def stored_weight(self) -> Tensor | None:
        """The weight as the module stores it. None if it is computed at every access."""
        weight = self.module._parameters.get(self.attribute)  # indexing would make ZeRO-3 gather it
        return vars(self.module).get(self.attribute) if weight is None else weight

    def forward(self, input: Tensor) -> Tensor:
        """Stands in for `nn.Linear.forward`."""
        module: Any = self.module
        weight = None if self.packed else module.weight
        bias = module.bias
        with without_torch_functions():  # which would only slow it down
            return self.linear(input, weight, bias)

    def linear(self, input: Tensor, weight: Tensor | None, bias: Tensor | None = None, expert: int = 0) -> Tensor:
        """`F.linear`, where no weight stands for the packed one."""
        if not self._has_values(input):
            return F.linear(input, self.widened() if weight is None else weight, bias)
        y = self.matmul(input.reshape(-1, input.shape[-1]), weight, expert)
        y = y if bias is None else y + bias.to(y.dtype)
        return y.reshape(*input.shape[:-1], y.shape[-1])

    def convolution(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        """`F.conv1d` to `F.conv3d`, as the matmul of the input's patches with the flattened filters."""
        if input.ndim < weight.ndim:  # one sample, without a batch axis
            return self.convolution(input[None], weight, bias, stride, padding, dilation, groups)[0]
        if not self._has_values(input):
            return getattr(F, f"conv{weight.ndim - 2}d")(input, weight, bias, stride, padding, dilation, groups)
        patches = _patches(input, weight.shape[2:], stride, padding, dilation)
        positions = patches.shape[:-1]
        rows = patches.reshape(math.prod(positions), groups, patches.shape[-1] // groups).transpose(0, 1)
        filters = weight.reshape(groups, len(weight) // groups, -1)
        y = self.matmul(rows, filters).transpose(0, 1).reshape(*positions, len(weight))
        y = y if bias is None else y + bias.to(y.dtype)
        return y.movedim(-1, 1).clone(memory_format=torch.contiguous_format)

    def _has_values(self, input: Tensor) -> bool:
        """Refuse all but dense floats. False for an empty input, as an idle expert gets, or a meta one."""
        if not input.is_floating_point() or input.is_nested or input.layout != torch.strided:
            kind = "nested" if input.is_nested else f"{input.dtype}, {input.layout}"
            raise UserError(f"{self.name} is quantised, and takes dense floats, not {kind}. Convert or exclude it.")
        return input.numel() > 0 and not input.is_meta

    def matmul(self, x: Tensor, weight: Tensor | None, expert: int = 0) -> Tensor:
        """`x @ weight.mT`, of two matrices or two batches of them."""
        context = self.context
        slot = self._slots[expert]
        device = x.device
        is_differentiated = weight is None or (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad))
        probe, listener = (None, None) if context.is_plain else slot.probe(is_differentiated)  # which may end a phase
        arithmetic = _PLAIN if context.is_plain else self.phases[context.clock.phase]
        dtype = autocast_dtype(device) or x.dtype
        if arithmetic.recipe.forward != torch.float32:
            x = x.to(dtype)
        scales = slot.scales.to(device) if self._delayed else None
        key = slot.key.to(device) if self._stochastic else None
        arguments = (arithmetic, listener, scales, key, None if probe is None else probe.to(device), x)
        with without_torch_functions():  # an enclosing module's interception must not take these matmuls for its own
            if weight is None:
                return PackedMatmul.apply(*arguments, *self._packed_weight()).to(dtype)
            with context.meter.paused() if context.meter else nullcontext():
                if listener and probe is not None and not is_differentiated:  # no backward pass will read this layer
                    operands = (x, weight, x.new_zeros(1, 1))
                    listener(arithmetic.readings(operands, Scaling(scales, key), probe.shape[-1], {}))
                y = QuantizedMatmul.apply(*arguments, weight, arithmetic.amaxes(x, weight))
            if context.meter and not context.is_plain:
                context.meter.add_converted(self.name, expert, x, weight, y)
            return y.to(dtype)

    def _packed_weight(self) -> tuple[Tensor, ...]:
        operands = self.context.operands
        return (*operands.packed[self.weight_name], *operands.sinks[self.weight_name])

    def widened(self) -> Tensor:
        return Widen.apply(*self._packed_weight())

    def give_up_weight(self) -> None:
        """For a storage level, whose packed weights come with the operands."""
        module: Any = self.module
        del module.weight
        module.__class__ = type(type(module).__name__, (type(module),), {"weight": property(lambda _: self.widened())})
        self.packed = True


def _patches(input: Tensor, kernel: Sequence[int], stride: Any, padding: Any, dilation: Any) -> Tensor:
    """[batch, *positions, channels * kernel], in the order of `F.unfold`, which takes only two dimensions."""
    axes = len(kernel)
    strides = _for_each_axis(stride, axes)
    dilations = _for_each_axis(dilation, axes)
    spans = [apart * (size - 1) + 1 for size, apart in zip(kernel, dilations, strict=True)]
    if padding == "same":
        sides = [((span - 1) // 2, span // 2) for span in spans]
    else:
        sides = [(size, size) for size in _for_each_axis(0 if padding == "valid" else padding, axes)]
    patches = F.pad(input, [size for pair in reversed(sides) for size in pair])
    for axis in range(axes):
        # Slices and not `Tensor.unfold`, whose gradient vmap cannot batch.
        last = patches.shape[2 + axis] - spans[axis]
        if last < 0:
            raise UserError(f"A kernel of {list(kernel)} does not fit an input shaped {list(input.shape)}.")
        before = (slice(None),) * (2 + axis)
        offsets = range(0, spans[axis], dilations[axis])
        patches = torch.stack([patches[(*before, slice(at, at + last + 1, strides[axis]))] for at in offsets], -1)
    return patches.movedim(1, 1 + axes).flatten(1 + axes)


def _for_each_axis(sizes: int | Sequence[int], axes: int) -> list[int]:
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * (axes // len(listed))
