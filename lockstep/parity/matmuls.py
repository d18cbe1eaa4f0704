"""Each converted layer's three matmuls, on operands for which the right answer is known closely.

A fault in them is shared by the engine and the plain recipe, and on real data four bits of noise could hide it. On
uniform random values every format is unbiased, and its error is a known share of its roundoff.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from lockstep.parity.findings import Finding, Kind, measure, roundoff_of
from lockstep.precision.context import QuantizerInputs
from lockstep.precision.layer import QuantizedLayer
from lockstep.precision.recipes import PASSES, ROLES, roundings
from lockstep.precision.wrapper import PrecisionWrapper

_SIZE = 128  # of every axis: a whole number of any preset's blocks
_AMAX = 0.75  # which no scale rule clips
_SCALE_TOLERANCE = 0.04
_UNQUANTIZED_TOLERANCE = 0.02


def matmul_findings(network: PrecisionWrapper) -> Iterator[Finding]:
    """Try every converted layer under every rule, and yield a finding for each matmul that fails."""
    generator = torch.Generator().manual_seed(0)
    dtype = network.precision.half.dtype if network.precision.half else torch.float32
    operands = ((2 * torch.rand(len(ROLES), _SIZE, _SIZE, generator=generator) - 1) * _AMAX).to(dtype)
    x, w, g = operands.float()
    expected = dict(zip(PASSES, (x @ w.T + w[0], g @ w, g.T @ x), strict=True))

    history = network.new_history()
    if network.precision.delayed:
        history = network.next_history(history, torch.full_like(history.scales, _AMAX))
    network.context.load(QuantizerInputs(history.scales, network.probe(0)))
    clock = network.context.clock
    for step in clock.first_steps:
        clock.enter(step)
        for layer in network.layers.values():
            recipe = layer.recipes[clock.phase]
            for name, actual in _results(layer, *operands.to(network.device)).items():
                roundoffs = [roundoff_of(cast.format) for cast in roundings(recipe, name)]
                yield from _faults(_place(layer, name), step, actual.float().cpu(), expected[name], roundoffs)


def _results(layer: QuantizedLayer, x: Tensor, w: Tensor, g: Tensor) -> dict[str, Tensor]:
    x = x.clone().requires_grad_()
    w = w.float().clone().requires_grad_()
    y = layer.linear(x, w, bias=w[0].detach())
    return dict(zip(PASSES, (y.detach(), *torch.autograd.grad(y, (x, w), g)), strict=True))


def _place(layer: QuantizedLayer, name: str) -> tuple[Kind, str]:
    if name == "forward":
        return "output", layer.name
    return "gradient", layer.weight_name if name == "weight_gradient" else f"the input of {layer.name}"


def _faults(
    place: tuple[Kind, str], step: int, actual: Tensor, expected: Tensor, roundoffs: list[float]
) -> Iterator[Finding]:
    """Judge one matmul. Correct rounding gives an error of about half the coarser operand's roundoff."""
    largest, error = measure(actual, expected)
    most = max(sum(roundoffs), _UNQUANTIZED_TOLERANCE)
    least = max(roundoffs, default=0.0) / 8
    scale = ((actual * expected).sum() / expected.square().sum()).item()
    if error > most:
        yield Finding(*place, step, largest, error, most, "matmul")
    elif abs(scale - 1) > _SCALE_TOLERANCE:
        yield Finding(*place, step, largest, abs(scale - 1), _SCALE_TOLERANCE, "matmul", scale)
    elif error < least:
        yield Finding(*place, step, largest, error, least, "rounding")
