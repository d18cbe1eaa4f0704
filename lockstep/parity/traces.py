"""What one step computes, and the comparison of two such."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lockstep.parity.findings import UNCUT, Check, Finding, measure
from lockstep.parity.tolerances import Tolerances

_UNCUT_GRADIENTS = 1e-2


class Trace(NamedTuple):
    """What one forward and backward pass has computed."""

    loss: Tensor
    outputs: dict[str, Tensor]  # as `<micro-batch>/<layer>`, in the order of execution
    gradients: dict[str, Tensor]
    loss_size: float = 0.0  # of the terms of a loss in which they may cancel
    scrambled: Mapping[str, Tensor] = {}  # the gradients if that of each of the model's outputs has a random sign


def gradients_of(model: nn.Module, loss: Tensor) -> dict[str, Tensor]:
    model.zero_grad()
    loss.backward()
    return {name: weight.grad.to_dense() for name, weight in model.named_parameters() if weight.grad is not None}


def differences(
    step: int, actual: Trace, expected: Trace, guided: Trace, vanishing: set[str], tolerances: Tolerances
) -> Iterator[Finding]:
    """Compare a pass with fp32's, in the order of execution.

    A rounding that flips a ReLU or a max-pool changes gradients by whole terms, in any precision. So for those the
    reference has made a second pass, `guided`, in which each layer was handed the candidate's values.
    """
    yield from output_differences(step, actual, expected, tolerances.output)
    yield Finding("loss", "loss", step, *measure(actual.loss, expected.loss, expected.loss_size), tolerances.output)
    yield from gradient_differences(
        step, actual, guided, vanishing, tolerances.gradient, rounded=tolerances.roundoff > 0
    )


def output_differences(
    step: int, actual: Trace, expected: Trace, tolerance: float, check: Check = "error"
) -> Iterator[Finding]:
    """Only the outputs that both have are compared."""
    for key, output in expected.outputs.items():
        if key in actual.outputs:
            errors = measure(actual.outputs[key], output)
            yield Finding("output", key.partition("/")[2], step, *errors, tolerance, check)


def gradient_differences(
    step: int,
    actual: Trace,
    expected: Trace,
    vanishing: set[str],
    tolerance: float,
    check: Check = "error",
    rounded: bool = False,
) -> Iterator[Finding]:
    """Compare gradients. If `rounded`, each is judged by at least the size that its terms have uncancelled."""
    whole = sum(grad.abs().double().square().sum().item() for grad in expected.gradients.values()) ** 0.5
    for name in backward_order(expected, actual):
        ours, theirs = actual.gradients.get(name), expected.gradients.get(name)
        zero = torch.zeros_like(expected.gradients[name] if ours is None else ours)
        scale = whole if theirs is None or name in vanishing else 0.0
        if rounded:
            scale = max(scale, uncancelled_size(name, expected))
        errors = measure(zero if ours is None else ours, zero if theirs is None else theirs, scale)
        yield Finding("gradient", name, step, *errors, tolerance, check)


def uncut_differences(step: int, cut: Trace, uncut: Trace, tolerances: Tolerances) -> Iterator[Finding]:
    """What the mere cutting of a batch does, with both sides in fp32.

    The gradients are judged together and loosely, since another order of sums can flip a ReLU.
    """
    zeros = {name: torch.zeros_like(grad) for name, grad in (cut.gradients | uncut.gradients).items()}
    ours, theirs = (torch.cat([grad.flatten() for grad in (zeros | of.gradients).values()]) for of in (cut, uncut))
    errors = measure(cut.loss, uncut.loss, uncut.loss_size)
    yield Finding("loss", UNCUT, step, *errors, tolerances.output)
    yield Finding("gradient", UNCUT, step, *measure(ours, theirs), max(tolerances.gradient, _UNCUT_GRADIENTS))


def uncancelled_size(name: str, expected: Trace) -> float:
    """A gradient is a sum over the samples that may nearly cancel, while the rounding errors of its terms do not.

    A bias's does so once the bias fits, and its terms are taken to be as large as the largest gradient in its layer.
    """
    size = expected.scrambled[name].norm().item() if name in expected.scrambled else 0.0
    own = expected.gradients.get(name)
    if own is None or own.ndim > 1:
        return size
    layer = name.rpartition(".")[0]
    grads = [grad for other, grad in expected.gradients.items() if other.rpartition(".")[0] == layer]
    return max(size, max(grad.abs().square().mean().sqrt().item() for grad in grads) * own.numel() ** 0.5)


def backward_order(expected: Trace, actual: Trace) -> list[str]:
    """Sort the parameters' names as the backward pass reaches them."""
    ran = {key.partition("/")[2]: index for index, key in reversed(list(enumerate(expected.outputs)))}
    names = list(expected.gradients | actual.gradients)
    return sorted(names, key=lambda name: -ran.get(name.rpartition(".")[0], -1))


def zero_in_theory(expected: Trace, in_fp64: Callable[[], Trace]) -> set[str]:
    """Gradients that are nothing but rounding noise, as that of a bias before BatchNorm: in fp64 they shrink with it.

    A true gradient stays as it is, however small, and is still held to its own size.
    """
    try:
        exact = in_fp64().gradients
    except (RuntimeError, TypeError):  # a model that names its own types
        exact = {}
    noise = {name for name, grad in exact.items() if grad.norm() <= 1e-3 * expected.gradients[name].norm().double()}
    return noise | {name for name, grad in expected.gradients.items() if not grad.any()}


def update_differences(
    step: int,
    before: dict[str, Tensor],
    actual: dict[str, Tensor],
    expected: dict[str, Tensor],
    spacing: dict[str, float],
    tolerance: float,
) -> Iterator[Finding]:
    """Compare the change in each weight, allowing for the `spacing` of the type that holds it."""
    for name, wanted in expected.items():
        start, end = before[name].cpu().double(), wanted.detach().cpu().double()
        slack = spacing[name] * torch.maximum(start.abs(), end.abs())
        errors = measure(actual[name].detach().cpu().double() - start, end - start, slack=slack)
        yield Finding("update", name, step, *errors, tolerance)
