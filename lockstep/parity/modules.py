"""Parity of two modules, for anyone's own tests."""

import copy
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.containers import map_leaves
from lockstep.core.errors import UserError
from lockstep.core.tf32 import without_tf32
from lockstep.core.trees import under
from lockstep.modules.activations import ActivationRecorder, hooked
from lockstep.modules.calling import Signature, entries
from lockstep.modules.modes import frozen_modules, start_training
from lockstep.modules.noise import StepSeeds, generators_preserved, noisy_modules, silence
from lockstep.modules.tensors import preserved
from lockstep.parity.draws import about_silenced, cannot_share, compiling_eager_draws, drawing_alike
from lockstep.parity.findings import Finding, Report, nothing_quantized, report, roundoffs, tolerances_of
from lockstep.parity.traces import (
    RoundingNoise,
    Trace,
    buffer_differences,
    changed,
    differences,
    gradients_of,
    update_differences,
    zero_in_theory,
)
from lockstep.precision.conversion import is_converted
from lockstep.precision.loop_context import steps_preserved
from lockstep.precision.policy import Precision, precision_named
from lockstep.tasks.objective import Objective, total_and_count
from lockstep.tasks.task import reciprocal

OptimizerFactory = Callable[[list[nn.Parameter]], torch.optim.Optimizer]

_HOST = torch.device("cpu")
_LEAST_ROUNDING = 1 / 16  # of a format's roundoff: a quantised matmul's error is about half of that roundoff


def compare(
    reference: nn.Module,
    candidate: nn.Module,
    batches: Iterable[Any],
    steps: int = 5,
    *,
    loss: Callable[[Any], Tensor] | None = None,
    objective: Callable[[nn.Module, Any], Any] | None = None,
    loss_scale: float = 1.0,
    optimizer: OptimizerFactory | None = None,
    precision: str = "fp32",
    tolerance: float | None = None,
    noise: bool = True,
) -> Report:
    """Train two modules side by side, and compare their losses, outputs, gradients, buffers and updates by name.

    Both should start with the same weights, and are left as they were. They run in training mode, with the same
    random numbers. After the first step the reference restarts from the candidate's weights, so errors do not add up.
    Gradients are also compared for the inputs that require one or, if none does, for the first that is a float.

    Args:
        reference: The module that is known to be right.
        candidate: One with the same parameter names, on any device and in any type.
        batches: A tuple, a list or a dict is unpacked if `forward` has arguments for its entries, and anything else
            is the one argument. Its tensors are moved to each module's device. Batches repeat if there are too few.
        steps: How many updates to compare.
        loss: A function from a module's output to one number. By default, the entry named `loss`, or else a sum of
            all the floats that it returns, with fixed random weights.
        objective: A function from a module and a batch to the loss, in place of `loss`. It calls the module itself,
            and may also give the pair of a sum and a count, or a dict with a `loss`.
        loss_scale: The factor on the candidate's loss in its backward pass.
        optimizer: A function from a list of parameters to an optimizer. By default SGD at 0.001 with momentum 0.9.
        precision: The candidate's precision, named as in the config. It sets the tolerances. In 8 or 4 bits, a
            candidate that shows no rounding fails.
        tolerance: The largest relative error allowed in any tensor, in place of those tolerances.
        noise: False turns dropout off, for modules that draw in different ways. Unless both are on a CPU, it is off.

    Returns:
        A report, which prints as a table. `passed` says whether every tensor was within its tolerance, `first` is the
        first one that was not, and `findings` has each tensor's error at its worst step. A finding has the fields
        `kind`, `name`, `check`, `step`, `largest`, `relative`, `db`, `tolerance` and `passed`.

    Example:
        >>> model = nn.Linear(4, 2)
        >>> report = compare(model, copy.deepcopy(model).double(), [{"input": torch.randn(8, 4)}])
        >>> assert report.passed, report
    """
    named = precision_named(precision, _HOST)
    tolerances = tolerances_of(named).overridden(tolerance, tolerance, tolerance)
    if isinstance(batches, Mapping):
        raise UserError("batches is one dict, and must list several. For one batch, give [batch].")
    if loss and objective:
        raise UserError("Give either loss, a function of the output, or objective, a function of a module and a batch.")
    chosen = [_arguments(reference, batch, objective) for batch in itertools.islice(batches, max(steps, 0))]
    if not chosen:
        raise UserError("There is nothing to compare. Give at least one batch and one step.")
    theirs, ours = dict(reference.named_parameters()), _plainly_named(dict(candidate.named_parameters()))
    if unmatched := {(n, p.shape) for n, p in theirs.items()} ^ {(n, p.shape) for n, p in ours.items()}:
        name, shape = min(unmatched)
        raise UserError(
            f"Only one of the modules has a parameter {name} shaped {list(shape)}. They must have the same."
        )
    unlike = [name for name in ours if not torch.equal(ours[name], theirs[name].to(ours[name]))]
    notes = [f"The modules start with different weights, first in {name}." for name in unlike[:1]]

    make = optimizer or partial(torch.optim.SGD, lr=1e-3, momentum=0.9)
    optimizers = [make(list(weights.values())) for weights in (ours, theirs) if weights]
    spacing = {name: max(torch.finfo(of[name].dtype).eps for of in (ours, theirs)) for name in ours}
    findings: list[Finding] = []
    rounding = RoundingNoise()
    with _borrowed(reference), _borrowed(candidate), steps_preserved(), without_tf32(), ExitStack() as stack:
        first = partial(_forward, arguments=chosen[0])
        notes += _share_noise(reference, candidate, first, noise, stack)
        tracked = _tracked_inputs(reference, chosen[0])
        for step, arguments in enumerate(itertools.islice(itertools.cycle(chosen), steps), 1):
            run = partial(_trace, arguments=arguments, tracked=tracked, loss=loss, step=step)
            starts = [changed({}, _untrained(each)) for each in (candidate, reference)]
            actual = run(candidate, {}, scale=loss_scale)
            with preserved(reference, parameters=True), steps_preserved():
                expected = run(reference, {})
            with preserved(reference, parameters=True), steps_preserved():
                vanishing = zero_in_theory(expected, partial(_in_fp64, run, reference))
            guided = run(reference, actual.outputs)
            findings += differences(step, actual, expected, guided, vanishing, tolerances)
            findings += _follow_buffers(step, candidate, reference, starts, tolerances.output)
            rounding.add(step, actual, guided, vanishing)
            before = {name: weight.detach().clone() for name, weight in ours.items()}
            _assign(theirs, before)
            for weights, each in zip((ours, theirs), optimizers, strict=False):
                for name, weight in weights.items():
                    weight.grad = actual.gradients[name].to(weight, copy=True) if name in actual.gradients else None
                each.step()
            findings += update_differences(step, before, {**ours}, {**theirs}, spacing, tolerances.update)
            _assign(theirs, ours)
    if named.recipe and not any(map(is_converted, reference.modules())):
        findings += _unless_rounded(findings, named)
    return report([*findings, *rounding.scale_findings(tolerances)], steps, notes)


def _share_noise(
    reference: nn.Module, candidate: nn.Module, forward: Callable[[nn.Module], Any], wanted: bool, stack: ExitStack
) -> list[str]:
    """Arrange that both draw the same random numbers, or else none. Return what the report must say about that."""

    def noisy(model: nn.Module) -> list[str]:
        with steps_preserved(), torch.compiler.set_stance("force_eager"):
            return noisy_modules(model, partial(forward, model))

    found = {model: noisy(model) for model in (reference, candidate)}
    if not any(found.values()):
        return []
    devices = set(map(_device, found))
    stack.enter_context(drawing_alike())
    stack.enter_context(compiling_eager_draws())
    if wanted and devices == {_HOST}:
        return []
    for model, names in found.items():
        silence(model, names)
    if len(devices) > 1 and (left := noisy(reference)):
        raise cannot_share(left, "Put both modules on one device.")
    return about_silenced(found[reference] or found[candidate])


def _untrained(model: nn.Module) -> dict[str, Tensor]:
    frozen = {name: weight for name, weight in model.named_parameters() if not weight.requires_grad}
    return _plainly_named(dict(model.named_buffers()) | frozen)


def _follow_buffers(
    step: int, candidate: nn.Module, reference: nn.Module, starts: list[dict[str, Tensor]], tolerance: float
) -> list[Finding]:
    """Compare those that either side has changed, and give the reference the candidate's.

    The candidate may have buffers of its own, and may do without those that the reference does not save.
    """
    ours, theirs = _untrained(candidate), _untrained(reference)
    saved = _plainly_named(reference.state_dict())
    moved = changed(starts[1], theirs) | changed(starts[0], ours)
    names = [name for name in moved if name in theirs and (name in ours or name in saved)]
    findings = list(buffer_differences(step, names, starts[1], ours, theirs, tolerance))
    alike = [name for name in names if name in ours and ours[name].shape == theirs[name].shape]
    _assign({name: theirs[name] for name in alike}, ours)
    return findings


def _unless_rounded(findings: list[Finding], precision: Precision) -> list[Finding]:
    """Whoever has quantised the candidate, that shows in its errors."""
    error = max(finding.relative for finding in findings)
    least = _LEAST_ROUNDING * min(roundoffs(precision))
    return [nothing_quantized(error, least)] if error < least else []


class _MeanOf(Objective):
    def outputs(self, model: nn.Module, inputs: Any) -> Any:
        total, count = total_and_count(self.function(model, inputs))
        return {"loss": total if math.isnan(count) else total * reciprocal(count)}


def _arguments(model: nn.Module, batch: Any, objective: Callable[..., Any] | None) -> tuple[Signature, Any]:
    """Decide how a batch is passed. A mapping of any class can be unpacked, and keeps its class if it is not."""
    if objective:
        return _MeanOf(function=objective), batch
    plain = dict(batch) if isinstance(batch, Mapping) else batch
    signature = Signature.of(model, plain)
    return signature, batch if signature.passing == "whole" else plain


def _floats(nested: Any, name: str) -> dict[str, Tensor]:
    """The floating-point tensors of an output, each under the expression that picks it."""
    if isinstance(nested, Tensor):
        return {name: nested} if nested.is_floating_point() else {}
    once = dict(enumerate(nested)) if isinstance(nested, tuple) else entries(nested)
    return {path: leaf for key, entry in once.items() for path, leaf in _floats(entry, f"{name}[{key!r}]").items()}


def _tracked_inputs(reference: nn.Module, arguments: tuple[Signature, Any]) -> list[int]:
    """The positions of the batch's tensors whose gradients are compared, since a layer must pass its gradient on."""
    tensors: list[Tensor] = []
    map_leaves(lambda value: tensors.append(value) if isinstance(value, Tensor) else None, arguments[1])
    if asked := [position for position, tensor in enumerate(tensors) if tensor.requires_grad]:
        return asked
    first = [position for position, tensor in enumerate(tensors) if tensor.is_floating_point()][:1]
    try:
        with preserved(reference, parameters=True), steps_preserved():
            _forward(reference, arguments, first)
    except RuntimeError:  # it is not differentiable in its input, which it may hand to NumPy
        return []
    return first


def _forward(
    model: nn.Module, arguments: tuple[Signature, Any], tracked: Collection[int] = ()
) -> tuple[Any, dict[str, Tensor]]:
    """The module's output, and the inputs that will get a gradient."""
    weight = _a_weight(model)
    signature, batch = arguments
    positions, inputs = itertools.count(), {}

    def moved(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        value = value.detach()
        if weight is not None:
            value = value.to(weight.device, weight.dtype if value.is_floating_point() else value.dtype)
        if (position := next(positions)) in tracked:
            inputs[f"input {position}"] = value.requires_grad_()
        return value.clone()  # which the module may change in place

    return signature.outputs(model, map_leaves(moved, batch)), inputs


def _a_weight(model: nn.Module) -> Tensor | None:
    return next(itertools.chain(model.parameters(), filter(Tensor.is_floating_point, model.buffers())), None)


def _device(model: nn.Module) -> torch.device:
    return getattr(_a_weight(model), "device", _HOST)


def _trace(
    model: nn.Module,
    their_outputs: dict[str, Tensor],
    arguments: tuple[Signature, Any],
    tracked: Collection[int],
    loss: Callable[[Any], Tensor] | None,
    step: int,
    scale: float = 1.0,
) -> Trace:
    StepSeeds(0, _device(model)).enter(step)
    recorder = ActivationRecorder(under("0/", their_outputs))
    is_objective = isinstance(arguments[0], Objective)  # whose result is not the module's own
    returned: dict[str, Tensor] = {}

    def record(_model: nn.Module, _inputs: Any, output: Any) -> None:
        returned.update({name: tensor.detach().clone() for name, tensor in _floats(output, "the model").items()})

    with hooked(model, recorder), model.register_forward_hook(record) if is_objective else nullcontext():
        output, inputs = _forward(model, arguments, tracked)
    if not is_objective:
        record(model, None, output)
    terms = loss(output) if loss else _usual_terms(output)
    total = terms.sum(dtype=torch.promote_types(terms.dtype, torch.float32)) * scale
    outputs = {f"0/{name}": activation for name, activation in (recorder.take() | returned).items()}
    found = gradients_of(model, total) | {name: each.grad for name, each in inputs.items() if each.grad is not None}
    gradients = {name: grad.to(torch.promote_types(grad.dtype, torch.float32)) / scale for name, grad in found.items()}
    return Trace(total.detach() / scale, _plainly_named(outputs), _plainly_named(gradients), terms.abs().sum().item())


def _usual_terms(output: Any) -> Tensor:
    """A plain sum would give no gradient to the layers before a normalisation, and miss values in the wrong place."""
    if isinstance(own := entries(output).get("loss"), Tensor):
        return own
    if not (tensors := _floats(output, "").values()):
        raise UserError(f"The modules return no float in their {type(output).__name__}. Give loss=, a function of it.")
    values = torch.cat([tensor.flatten() for tensor in tensors])
    weights = 2 * torch.rand(len(values), generator=torch.Generator().manual_seed(0), device=_HOST)
    return values.masked_fill(values.isinf(), 0) * weights.to(values.device)  # infinite where logits are masked


def _in_fp64(run: Callable[..., Trace], model: nn.Module) -> Trace:
    return run(copy.deepcopy(model).double(), {})


def _plainly_named(named: dict[str, Any]) -> dict[str, Any]:
    """Strip the `_orig_mod.` that `torch.compile` puts into names."""
    return {name.replace("_orig_mod.", ""): value for name, value in named.items()}


@torch.no_grad()
def _assign(weights: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, weight in weights.items():
        weight.copy_(values[name])


@contextmanager
def _borrowed(model: nn.Module) -> Iterator[None]:
    """Train a module, and restore it afterwards. A copy would not do, since it loses its tensors' hooks."""
    grads = [(weight, weight.grad) for weight in model.parameters()]
    try:
        with preserved(model, parameters=True), generators_preserved(_device(model)):
            start_training(model, frozen_modules(model))
            yield
    finally:
        for weight, grad in grads:
            weight.grad = grad
