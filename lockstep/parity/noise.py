"""What the errors against fp32 show over all steps: whether they are rounding noise, and which layers make it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.parity.findings import Finding, LayerNoise, as_doubles
from lockstep.parity.tolerances import Tolerances
from lockstep.parity.traces import Trace, backward_order, uncancelled_size

_NOISE_ALONG = 2.0  # how far a gradient's scale may be off in one step, in units of its noise
_DRAWS = 4  # steps over which that averages out; no more, since weights that change little round alike


@dataclass
class _Sums:
    """Inner products of a tensor `a` and its reference `r`, summed over the steps."""

    aa: float = 0.0
    ar: float = 0.0
    rr: float = 0.0
    errors: float = 0.0  # (a - r) . (a - r), which the others would give with too few digits
    uncancelled: float = 0.0  # r . r, if the terms of `r` did not cancel

    def add(self, actual: Tensor, expected: Tensor, uncancelled: float = 0.0) -> None:
        if actual.shape != expected.shape:  # which fails another check
            return
        actual, expected = as_doubles(actual), as_doubles(expected)
        self.aa += actual.square().sum().item()
        self.ar += (actual * expected).sum().item()
        self.rr += expected.square().sum().item()
        self.errors += (actual - expected).square().sum().item()
        self.uncancelled += uncancelled**2

    @property
    def relative(self) -> float:
        return math.sqrt(self.errors / self.rr)

    @property
    def scale(self) -> float:
        """The multiple of the reference that is nearest to the tensor."""
        return self.ar / self.rr

    @property
    def noise(self) -> float:
        """The error that no scale explains."""
        return math.sqrt(max(0.0, self.aa / self.rr - self.scale**2))


class RoundingNoise:
    """Adds up one member's errors over the steps.

    The reference was handed the candidate's outputs, so an output's error is its own layer's.
    """

    def __init__(self) -> None:
        self._outputs: dict[str, _Sums] = defaultdict(_Sums)
        self._gradients: dict[str, _Sums] = defaultdict(_Sums)
        self._steps: list[int] = []

    def add(self, step: int, actual: Trace, guided: Trace, vanishing: set[str]) -> None:
        self._steps.append(step)
        for key, output in guided.outputs.items():
            if key in actual.outputs:
                self._outputs[key.partition("/")[2].partition("#")[0]].add(actual.outputs[key], output)
        for name in backward_order(guided, actual):
            if name in guided.gradients and name not in vanishing:
                grad = guided.gradients[name]
                ours = actual.gradients.get(name, torch.zeros_like(grad))
                self._gradients[name].add(ours, grad, uncancelled_size(name, guided))

    def scale_findings(self, tolerances: Tolerances) -> Iterator[Finding]:
        """Noise points every way, and so leaves a gradient's scale alone. A fault that multiplies it does not."""
        if tolerances.scale is None:
            return
        for name, sums in _measured(self._gradients).items():
            # In a tensor of few values, all the noise may lie along the gradient, where it cannot be measured.
            unseen = tolerances.roundoff * math.sqrt(sums.uncancelled / sums.rr)
            noise_along = math.hypot(sums.noise, unseen) * _NOISE_ALONG / math.sqrt(min(len(self._steps), _DRAWS))
            tolerance = tolerances.scale + noise_along
            off = abs(sums.scale - 1)
            yield Finding("gradient", name, self._steps[-1], off, off, tolerance, "scale", sums.scale)

    def by_layer(self, weights: Mapping[str, str]) -> Iterator[LayerNoise]:
        """Yield the errors of the layers whose weights these are. An uncalled one has its parent's output."""
        outputs = _measured(self._outputs)
        gradients = _measured(self._gradients)
        for layer, weight in weights.items():
            module = weight.rpartition(".")[0]
            output = outputs.get(module if module in self._outputs else module.rpartition(".")[0])
            gradient = gradients.get(weight)
            if output or gradient:
                of_gradient = (gradient.relative, gradient.scale) if gradient else (None, None)
                yield LayerNoise(layer, output.relative if output else None, *of_gradient)


def _measured(sums: Mapping[str, _Sums]) -> dict[str, _Sums]:
    """Keep the sums whose reference is not zero and whose error is finite. The others fail another check."""
    return {name: own for name, own in sums.items() if own.rr > 0 and math.isfinite(own.errors)}
