"""What one step computes, and the comparison of two such."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lockstep.parity.findings import UNCUT, Check, Finding, as_doubles, measure
from lockstep.parity.tolerances import Tolerances

_UNCUT_GRADIENTS = 1e-2
_LEAST_CHANGE = 1e-2  # of a layer's buffers, against which the error of one that has settled is measured


class Trace(NamedTuple):
    """What one forward and backward pass has computed."""

    loss: Tensor
    outputs: dict[str, Tensor]  # as `<micro-batch>/<layer>`, in the order of execution
    gradients: dict[str, Tensor]
    loss_size: float = 0.0  # of the terms of a loss in which they may cancel
    scrambled: Mapping[str, Tensor] = {}  # the gradients if that of each of the model's outputs has a random sign
    moved: Mapping[str, Tensor] = {}  # the buffers and the weights that the pass itself has changed


def gradients_of(model: nn.Module, loss: Tensor) -> dict[str, Tensor]:
    model.zero_grad()
    add_gradients(loss)
    return gradients_in(model)


def add_gradients(loss: Tensor) -> None:
    if loss.requires_grad:  # a model may skip all that it could train
        loss.backward()


def gradients_in(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight.grad.to_dense() for name, weight in model.named_parameters() if weight.grad is not None}


def differences(
    step: int, actual: Trace, expected: Trace, guided: Trace, vanishing: set[str], tolerances: Tolerances
) -> Iterator[Finding]:
    """Compare a pass with fp32's, in the order of execution.

    A rounding that flips a ReLU or a max-pool changes gradients by whole terms, in any precision. So for those the
    reference has made a second pass, `guided`, in which each layer was handed the candidate's values. If a rounding
    has routed a sample to another expert, only that pass has outputs like the candidate's.
    """
    if _shapes_differ(actual, expected) and not _shapes_differ(actual, guided):
        expected = guided
    yield from output_differences(step, actual, expected, tolerances.output)
    yield Finding("loss", "loss", step, *measure(actual.loss, expected.loss, expected.loss_size), tolerances.output)
    yield from gradient_differences(
        step, actual, guided, vanishing, tolerances.gradient, rounded=tolerances.roundoff > 0
    )


def _shapes_differ(actual: Trace, expected: Trace) -> bool:
    return any(actual.outputs.get(key, output).shape != output.shape for key, output in expected.outputs.items())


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
    except Exception:  # a model that names its own types, or that cannot be copied
        exact = {}
    found = expected.gradients.items()
    return {name for name, grad in found if not grad.any() or exact.get(name, grad).norm() <= 1e-3 * grad.norm()}


def changed(before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies of the tensors that are new, or no longer what they were."""
    dense = {name: tensor.detach().to_dense() for name, tensor in after.items()}
    return {name: t.clone() for name, t in dense.items() if name not in before or not t.equal(before[name].to_dense())}


def buffer_differences(
    step: int,
    names: Collection[str],
    before: Mapping[str, Tensor],
    actual: Mapping[str, Tensor],
    expected: Mapping[str, Tensor],
    tolerance: float,
) -> Iterator[Finding]:
    """Compare some buffers after a pass, by the size of the change.

    A running mean of centred values changes only by rounding, so a float is judged by the largest change in its layer.
    """

    def size(name: str) -> float:
        end = as_doubles(expected[name]).nan_to_num(0, 0, 0)
        is_comparable = name in before and before[name].shape == expected[name].shape
        change = end - as_doubles(before[name]).nan_to_num(0, 0, 0) if is_comparable else end
        least = _LEAST_CHANGE * end.norm().item() if expected[name].is_floating_point() else 0.0
        return max(change.norm().item(), least) / max(end.numel(), 1) ** 0.5

    floats = [name for name in names if name in expected and expected[name].is_floating_point()]
    for name in names:
        if name not in actual or name not in expected or actual[name].shape != expected[name].shape:
            yield Finding("buffer", name, step, math.inf, math.inf, tolerance)
            continue
        beside = [other for other in floats if other.rpartition(".")[0] == name.rpartition(".")[0]]
        scale = max(map(size, beside if name in floats else [name])) * expected[name].numel() ** 0.5
        ours, theirs = as_doubles(actual[name]), as_doubles(expected[name])
        errors = (ours - theirs).masked_fill(ours == theirs, 0)
        spacing = torch.finfo(actual[name].dtype).eps if actual[name].is_floating_point() else 0.0
        slack = spacing * theirs.abs().nan_to_num(0, 0)
        yield Finding("buffer", name, step, *measure(errors, torch.zeros_like(errors), scale, slack), tolerance)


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
        start, end = as_doubles(before[name]), as_doubles(wanted)
        slack = spacing[name] * torch.maximum(start.abs(), end.abs())
        errors = measure(as_doubles(actual[name]) - start, end - start, slack=slack)
        yield Finding("update", name, step, *errors, tolerance)
