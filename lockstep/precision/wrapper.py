"""A plain model with a precision applied from outside, in one fixed order: quantised layers, then 16 bits."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lockstep.core.batch import Inputs
from lockstep.core.containers import copied
from lockstep.core.errors import UserError
from lockstep.modules.activations import ActivationRecorder, hooked
from lockstep.modules.calling import Signature
from lockstep.modules.modes import frozen_modules, start_training
from lockstep.modules.noise import silence
from lockstep.precision.arithmetic import Backend
from lockstep.precision.context import Clock, QuantizerContext, QuantizerInputs
from lockstep.precision.conversion import Conversion
from lockstep.precision.coverage import Counted, Coverage
from lockstep.precision.delayed import History, delayed_ranges
from lockstep.precision.half import HalfScope
from lockstep.precision.layer import QuantizedLayer
from lockstep.precision.policy import Precision
from lockstep.precision.recipes import ROLES
from lockstep.precision.rerouting import Choices
from lockstep.precision.spared import Router


class PrecisionWrapper(nn.Module):
    """Takes over `model`, whose parameters keep their names, and gives the output that counts, in at least fp32.

    The model is on the `device` already, unless a sharding library is going to put it there.

    With `capture` it keeps its layers' outputs, and the `quiet` modules do not enter training mode. `calls` estimates
    how often a pass multiplies by each layer's weight, which sets how much room a probe starts with.
    """

    def __init__(
        self,
        model: nn.Module,
        signature: Signature,
        precision: Precision,
        device: torch.device,
        calls: Mapping[str, int] | None = None,
        capture: bool = False,
        clock: Clock | None = None,
        quiet: Collection[str] = (),
    ) -> None:
        super().__init__()
        self.model = model
        for buffer in model.buffers():
            if buffer.layout == torch.strided and 0 in buffer.stride():  # nothing can be copied into an expanded one
                buffer.data = buffer.clone(memory_format=torch.contiguous_format)
        self.signature = signature
        self.precision = precision
        self.device = device
        self.calls = calls or {}
        self.shapes = {name: tuple(w.shape) for name, w in model.named_parameters() if w.requires_grad}
        self.context = QuantizerContext(clock or Clock())
        self.sites: dict[str, QuantizedLayer] = {}
        self.unconverted: list[str] = []
        self.routers: dict[str, Router] = {}
        rows: list[QuantizedLayer] = []
        self.packed: list[str] = []  # the weights that a storage level keeps, out of the model unless it stays wide
        self._frozen = frozen_modules(model)
        self._quiet = quiet
        if precision.recipe:
            backend: Backend = "emulated" if precision.emulated else "torch"
            self._conversion = Conversion(model, precision, backend, self.context, prefix="precision.")
            self.sites = self._conversion.layers
            self.unconverted = self._conversion.unconverted
            self.routers = self._conversion.routers
            rows = self._conversion.rows
        # Those that are reported. Any other is quantised too, should it reach a matmul after all.
        self.layers = {name: site for name, site in self.sites.items() if site.is_certain or name in self.calls}
        self._choices = Choices(self.routers)
        self._delayed = precision.delayed
        self._ranges = delayed_ranges([layer.recipes for layer in rows], device)
        self.stochastic = precision.stochastic
        self._probe_rows = max([1, *(self.calls.get(name, 1) for name in self.layers)])
        if precision.level:
            self._give_up_weights()
        self._vendor = precision.takeover(model, self.layers, capture) if precision.takeover else None
        if precision.half:
            HalfScope(model, precision.half, device.type)
        converted = {layer.weight_name.rpartition(".")[0] for layer in self.layers.values()}
        self.recorder = ActivationRecorder(backward=converted) if capture else None
        if self.recorder:
            hooked(model, self.recorder)  # for as long as the model lives
        self.train()

    def forward(self, inputs: Inputs, operands: QuantizerInputs) -> Tensor:
        inputs = copied(inputs)
        if self.sites:
            self.context.load(operands)
        if self.recorder:
            self.recorder.take()  # what evaluation or a recomputed block has left
        if self._vendor or (self.routers and operands.probe.shape[-1] > 1):  # the latter in a health pass
            with self._vendor(operands) if self._vendor else self._choices.noting():
                outputs = self.signature.call(self.model, inputs)
        else:
            outputs = self.signature.call(self.model, inputs)
        is_narrow = isinstance(outputs, Tensor) and outputs.dtype not in (torch.float32, torch.float64)
        return outputs.float() if is_narrow else outputs

    @property
    def counts_calls(self) -> bool:
        """Whether a training pass must tell a layer's calls apart, because their amaxes would add up."""
        return self._delayed and self._probe_rows > 1

    def probe(self, readings: int) -> Tensor:
        """The zeros whose gradient will be the first `readings` of `READINGS`, for each call of each layer."""
        return torch.zeros(len(self._ranges), self._probe_rows, len(ROLES), readings, device=self.device)

    def new_history(self) -> History:
        return History.start(len(self._ranges), self.precision.window.steps if self._delayed else 0, self.device)

    def next_history(self, history: History, amaxes: Tensor) -> History:
        return history.after(amaxes, self._ranges, self.precision.window)

    def coverage(self, counted: Counted, steps: int, trains: bool = True) -> Coverage:
        """That of a training of so many steps like the counted one, or else of scoring its last weights."""
        phases = dict(enumerate(self.context.clock.shares(max(steps, 1))))
        if not trains:
            counted, phases = counted.forward_only(), {max(filter(phases.__getitem__, phases)): 1.0}
        return counted.coverage(self._conversion.low_shares(phases))

    def activations(self) -> dict[str, Tensor]:
        """The layers' outputs in the last forward pass, if they are captured, and in a health pass the experts."""
        found = self.recorder.take() if self.recorder else {}
        if self.routers:
            return found | {f"experts/{router}": experts for router, experts in self._choices.take().items()}
        return found

    def train(self, mode: bool = True) -> "PrecisionWrapper":
        self.training = mode
        if mode:
            start_training(self.model, self._frozen)
            silence(self.model, self._quiet)
        else:
            self.model.eval()
        return self

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Without the fused path that torch's transformer layers take in evaluation, which calls no layer."""
        fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        self.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.train()
            torch.backends.mha.set_fastpath_enabled(fast_path)

    def _give_up_weights(self) -> None:
        uses = Counter(id(weight) for _, weight in self.model.named_parameters(remove_duplicate=False))
        for name, layer in self.layers.items():
            if not layer.module.weight.requires_grad:
                continue
            if self.calls.get(name, 1) > 1 or uses[id(layer.module.weight)] > 1:
                raise UserError(
                    f"precision.level cannot store the weight of {name}, which is used more than once: FP8 gradients "
                    f"do not add. Leave it out with 'precision.exclude=[{name}]', or set precision.level=null."
                )
            self.packed.append(layer.weight_name)
            if not self.precision.stays_wide:
                layer.give_up_weight()
