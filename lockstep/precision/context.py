"""What carries scales, keys and probes to the converted layers, past a `forward` that knows nothing of them."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from lockstep.precision.coverage import Counted, FlopMeter
from lockstep.precision.functions import Listener
from lockstep.precision.stochastic import layer_key
from lockstep.precision.storage import Packed


class QuantizerInputs(NamedTuple):
    """What the converted layers need for one forward pass, beside their parameters."""

    scales: Tensor  # [layers, roles], where each expert counts as a layer
    probe: Tensor  # [layers, calls, roles, readings]. Gradients add, so every call of a layer has a row of its own.
    packed: Mapping[str, Packed] = {}  # under a storage level, the weights by name
    sinks: Mapping[str, Packed] = {}
    key: Tensor | None = None  # of stochastic rounding; a pass that is no step of the training needs none
    is_plain: bool = False  # whether this pass quantises nothing, for a comparison


class Clock:
    """Tells the layers which phase the training is in. All networks of a training share one."""

    def __init__(self, first_steps: Sequence[int] = (1,)) -> None:
        self.first_steps = first_steps
        self.phase = 0

    def enter(self, step: int) -> None:
        self.phase = bisect_right(self.first_steps, max(step, 1)) - 1

    def shares(self, steps: int) -> list[float]:
        """How much of a training of this length each phase takes up."""
        bounds = [min(first, steps + 1) for first in (*self.first_steps, steps + 1)]
        return [(end - start) / steps for start, end in pairwise(bounds)]


class QuantizerContext:
    """Holds what the converted layers need in a pass. It stays afterwards, for checkpointed blocks to recompute."""

    operands: QuantizerInputs
    probes: list[Tensor]  # that of the operands, and more like it if a layer is called more often than it has rows
    calls: dict[int, int]

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.meter: FlopMeter | None = None  # while the coverage is measured
        self.is_plain = False
        self._reads_health = False
        self._input_slots: list[_InputSlot] = []

    @contextmanager
    def counting(self, model: nn.Module, part: nn.Module | None = None) -> Iterator[Counted]:
        """Count the FLOPs in all of `model`, of which this context may serve only a `part`."""
        self.meter = FlopMeter()
        try:
            with self.meter.measuring(model, model if part is None else part):
                yield self.meter.counted
        finally:
            self.meter = None

    @property
    def is_observed(self) -> bool:
        """Whether this pass measures the coverage or the health."""
        return self.meter is not None or self._reads_health

    @contextmanager
    def plainly(self) -> Iterator[None]:
        """Around a pass that is neither quantised nor counted."""
        self.is_plain = True
        try:
            with self.meter.paused() if self.meter else nullcontext():
                yield
        finally:
            self.is_plain = False

    def load(self, operands: QuantizerInputs) -> None:
        self.operands = operands
        self.is_plain = operands.is_plain
        self._reads_health = operands.probe.shape[-1] > 1
        self.probes = [operands.probe]
        self.calls = {}
        scales = operands.scales
        key = scales.new_zeros((), dtype=torch.int64) if operands.key is None else operands.key
        keys = layer_key(key, torch.arange(len(scales), device=key.device))
        first_rows = operands.probe[:, 0]
        for slot, *own in zip(self._input_slots, scales.unbind(), keys.unbind(), first_rows.unbind(), strict=True):
            slot.load(*own)

    def slot(self, layer: int) -> "Slot":
        self._input_slots.append(_InputSlot(self, layer))
        return self._input_slots[-1]

    def probe(self, layer: int) -> Tensor:
        """The row for the next call of a layer."""
        first = self.operands.probe
        call = self.calls.get(layer, 0)
        self.calls[layer] = call + 1
        number = call // first.shape[1]
        row = call % first.shape[1]
        if number == len(self.probes):
            self.probes.append(torch.zeros_like(first).requires_grad_())
        return self.probes[number][layer, row]

    def readings(self) -> list[Tensor]:
        """What a backward pass has left in the probes."""
        return [torch.zeros_like(probe) if probe.grad is None else probe.grad for probe in self.probes]


class Slot(Protocol):
    """One layer's place in a context. With tensors of its own, and no index, like blocks share a compiled graph."""

    scales: Tensor
    key: Tensor

    def probe(self, is_differentiated: bool) -> tuple[Tensor | None, Listener | None]:
        """Begin a call, and say where its readings go, if any are wanted."""


class _InputSlot:
    def __init__(self, context: QuantizerContext, layer: int) -> None:
        self._context = context
        self._layer = layer

    def load(self, scales: Tensor, key: Tensor, first_row: Tensor) -> None:
        self.scales = scales
        self.key = key
        self._first_row = first_row

    def probe(self, is_differentiated: bool) -> tuple[Tensor | None, None]:
        _, calls, _, readings = self._context.operands.probe.shape
        if not readings:
            return None, None
        # The compiler allows no counting inside a checkpointed block. Should a layer there run more often than was
        # estimated, its amaxes add up, which errs towards a smaller scale.
        if torch.compiler.is_compiling() and calls == 1:
            return self._first_row, None
        return self._context.probe(self._layer), None
