"""What a step computes, and the comparison of two such: step by step, and as rounding noise over all steps."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lockstep.parity.findings import UNCUT, Check, Finding, LayerNoise, Tolerances, as_doubles, measure

_UNCUT_GRADIENTS = 1e-2
_LEAST_CHANGE = 1e-2  # of a layer's buffers, against which the error of one that has settled is measured
_NOISE_ALONG = 2.0  # how far a gradient's scale may be off in one step, in units of its noise
_DRAWS = 4  # steps over which that averages out; no more, since weights that change little round alike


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
