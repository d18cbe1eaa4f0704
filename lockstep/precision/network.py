"""A plain model with a precision applied from outside, in one fixed order: quantised layers, then 16 bits."""

from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from lockstep.core.errors import UserError, nearest
from lockstep.modules.activations import ActivationRecorder, train_without_noise
from lockstep.modules.calling import Signature
from lockstep.precision.half import HalfScope
from lockstep.precision.linear import Arithmetic, Operands, QuantizedLinear, Tape
from lockstep.precision.policy import Precision


class Network(nn.Module):
    """Takes over `model`, whose parameters keep their names, and gives its outputs in fp32.

    `calls` says how often a forward pass calls each module. A linear layer that is never called, because its owner
    reads the weight directly, cannot be converted. A network that is `watched` keeps its layers' outputs, and has no
    dropout.
    """

    def __init__(
        self,
        model: nn.Module,
        signature: Signature,
        precision: Precision,
        calls: Mapping[str, int],
        device: torch.device,
        watched: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.signature, self.tape = model, signature, Tape()
        self.layers: dict[str, QuantizedLinear] = {}
        self.unconverted: list[str] = []
        self.packed: list[str] = []  # the weights that a storage level took out of the model
        if precision.recipe:
            wide = precision.level if precision.stays_wide else None
            self._quantize(precision, Arithmetic(precision.recipe, precision.emulated, wide), calls)
        if precision.level and not precision.stays_wide:
            self._give_up_weights()
        self._vendor = precision.takeover(self.model, self.layers, watched) if precision.takeover else None
        if precision.half:
            HalfScope(self.model, precision.half, device.type)
        self.tap = ActivationRecorder(self.model) if watched else None

    def forward(self, inputs: Tensor, operands: Operands) -> Tensor:
        self.tape.load(operands)
        if self.tap:
            self.tap.take()  # what evaluation or a recomputed block has left
        if not self._vendor:
            return self.signature.call(self.model, inputs).float()
        with self._vendor(operands):
            return self.signature.call(self.model, inputs).float()

    def heard(self) -> dict[str, Tensor]:
        """The layers' outputs in the last forward pass."""
        return self.tap.take() if self.tap else {}

    def train(self, mode: bool = True) -> "Network":
        super().train(mode)
        if mode and self.tap:
            train_without_noise(self.model)
        return self

    def _quantize(self, precision: Precision, arithmetic: Arithmetic, calls: Mapping[str, int]) -> None:
        linears = {name: module for name, module in self.model.named_modules() if isinstance(module, nn.Linear)}
        chosen = _matching("include", precision.include, linears) - _matching("exclude", precision.exclude, linears)
        replacements, row = {}, 0
        for name, linear in linears.items():
            # A subclass with a forward of its own, or a parametrised weight, computes something else.
            plain = type(linear).forward is nn.Linear.forward and isinstance(linear.weight, nn.Parameter)
            if name in chosen and plain and calls.get(name):
                rows = range(row, row := row + calls[name])
                layer = QuantizedLinear(linear, name, len(self.layers), rows, arithmetic, self.tape)
                self.layers[name] = replacements[linear] = layer
            else:
                self.unconverted.append(name)
        if not self.layers:
            raise UserError(
                "This precision converts no layer: it needs an nn.Linear that the model calls, that precision.include "
                f"matches and that precision.exclude does not. Linear layers: {', '.join(linears) or 'none'}. "
                "Change the patterns, or use precision=bf16."
            )
        for path, module in list(self.named_modules(remove_duplicate=False)):
            if module in replacements:
                self.set_submodule(path, replacements[module])

    def _give_up_weights(self) -> None:
        uses = Counter(id(weight) for _, weight in self.model.named_parameters(remove_duplicate=False))
        for name, layer in self.layers.items():
            if layer.weight is None or not layer.weight.requires_grad:
                continue
            if len(layer.rows) > 1 or uses[id(layer.weight)] > 1:
                raise UserError(
                    f"precision.level cannot store the weight of {name}, which is used more than once: FP8 gradients "
                    f"do not add. Leave it out with 'precision.exclude=[{name}]', or set precision.level=null."
                )
            self.packed.append(layer.weight_name)
            layer.weight = None


def _matching(key: str, patterns: tuple[str, ...], names: Mapping[str, nn.Module]) -> set[str]:
    matched = set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(name, pattern)}
        if names and not matches:
            raise UserError(
                f"precision.{key} has '{pattern}', which matches no linear layer. Nearest: {nearest(pattern, names)}"
            )
        matched |= matches
    return matched
