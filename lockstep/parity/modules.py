"""Parity of two modules, for anyone's own tests."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.containers import map_leaves
from lockstep.core.errors import UserError
from lockstep.core.trees import under
from lockstep.modules.activations import ActivationRecorder, hooked
from lockstep.modules.calling import Signature, entries
from lockstep.modules.modes import start_training
from lockstep.parity.findings import Finding, Report, report
from lockstep.parity.noise import RoundingNoise
from lockstep.parity.tf32 import without_tf32
from lockstep.parity.tolerances import tolerances_of
from lockstep.parity.traces import Trace, differences, gradients_of, update_differences, zero_in_theory
from lockstep.precision.policy import precision_named

OptimizerFactory = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


def compare(
    reference: nn.Module,
    candidate: nn.Module,
    batches: Iterable[Any],
    steps: int = 5,
    *,
    loss: Callable[[Any], Tensor] | None = None,
    loss_scale: float = 1.0,
    optimizer: OptimizerFactory | None = None,
    precision: str = "fp32",
    tolerance: float | None = None,
) -> Report:
    """Train two modules side by side, and compare their losses, layer outputs, gradients and updates by name.

    Both should start with the same weights, and are left as they were. Dropout is off. After the first step the
    reference restarts from the candidate's weights, so that errors do not add up.

    Args:
        reference: The module that is known to be right.
        candidate: One with the same parameter names, on any device and in any type.
        batches: A tuple, a list or a dict is unpacked if `forward` has arguments for its entries, and anything else
            is the one argument. Its tensors are moved to each module's device. Batches repeat if there are too few.
        steps: How many updates to compare.
        loss: From a module's output to one number. By default, the sum of the output: of a tuple's last entry, or of
            the entry named `loss` or `logits`.
        loss_scale: Multiplies the candidate's loss for its backward pass.
        optimizer: From a list of parameters to an optimizer. By default SGD at 0.001 with momentum 0.9.
        precision: The candidate's precision, named as in the config. It sets the tolerances.
        tolerance: The largest relative error allowed in any tensor, in place of those tolerances.

    Returns:
        A report, which prints as a table. `passed` says whether every tensor was within its tolerance, `first` is the
        first one that was not, and `findings` has each tensor's error at its worst step.

    Example:
        >>> model = nn.Linear(4, 2)
        >>> report = compare(model, copy.deepcopy(model).double(), [{"input": torch.randn(8, 4)}])
        >>> assert report.passed, report
    """
    usual = tolerances_of(precision_named(precision, torch.device("cpu")))
    tolerances = usual.overridden(tolerance, tolerance, tolerance)
    if isinstance(batches, Mapping):
        raise UserError("batches is one dict, and must list several. For one batch, give [batch].")
    chosen = list(itertools.islice(batches, max(steps, 0)))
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
    optimizers = [make(list(weights.values())) for weights in (ours, theirs)]
    spacing = {name: max(torch.finfo(of[name].dtype).eps for of in (ours, theirs)) for name in ours}
    findings: list[Finding] = []
    noise = RoundingNoise()
    with _borrowed(reference), _borrowed(candidate), without_tf32():
        for step, batch in enumerate(itertools.islice(itertools.cycle(chosen), steps), 1):
            run = partial(_trace, arguments=_arguments(reference, batch), loss=loss)
            actual = run(candidate, {}, scale=loss_scale)
            expected = run(reference, {})
            guided = run(reference, actual.outputs)
            vanishing = zero_in_theory(expected, partial(_in_fp64, run, reference))
            findings += differences(step, actual, expected, guided, vanishing, tolerances)
            noise.add(step, actual, guided, vanishing)
            before = {name: weight.detach().clone() for name, weight in ours.items()}
            _assign(theirs, before)
            for weights, each in zip((ours, theirs), optimizers, strict=True):
                for name, weight in weights.items():
                    weight.grad = actual.gradients[name].to(weight, copy=True) if name in actual.gradients else None
                each.step()
            findings += update_differences(step, before, {**ours}, {**theirs}, spacing, tolerances.update)
            _assign(theirs, ours)
    return report([*findings, *noise.scale_findings(tolerances)], steps, notes)


def _arguments(model: nn.Module, batch: Any) -> tuple[Signature, Any]:
    """Decide how a batch is passed. A mapping of any class can be unpacked, and keeps its class if it is not."""
    plain = dict(batch) if isinstance(batch, Mapping) else batch
    signature = Signature.of(model, plain)
    return signature, batch if signature.passing == "whole" else plain


def _trace(
    model: nn.Module,
    their_outputs: dict[str, Tensor],
    arguments: tuple[Signature, Any],
    loss: Callable[[Any], Tensor] | None,
    scale: float = 1.0,
) -> Trace:
    weight = next(model.parameters())
    signature, batch = arguments

    def moved(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(weight.device, weight.dtype if value.is_floating_point() else value.dtype, copy=True)

    recorder = ActivationRecorder(under("0/", their_outputs))
    with hooked(model, recorder):
        output = signature.outputs(model, map_leaves(moved, batch))
    terms = loss(output) if loss else _usual_terms(output)
    total = terms.sum(dtype=torch.promote_types(terms.dtype, torch.float32)) * scale
    outputs = {f"0/{name}": activation for name, activation in recorder.take().items()}
    gradients = {
        name: grad.to(torch.promote_types(grad.dtype, torch.float32)) / scale
        for name, grad in gradients_of(model, total).items()
    }
    return Trace(total.detach() / scale, _plainly_named(outputs), _plainly_named(gradients), terms.abs().sum().item())


def _usual_terms(output: Any) -> Tensor:
    named = entries(output)
    last = output[-1] if isinstance(output, tuple | list) and output else output
    for terms in (last, named.get("loss"), named.get("logits")):
        if isinstance(terms, Tensor):
            return terms
    raise UserError(f"The modules return a {type(output).__name__}. Give loss=, a function from that to one number.")


def _in_fp64(run: Callable[..., Trace], model: nn.Module) -> Trace:
    return run(copy.deepcopy(model).double(), {})


def _plainly_named(named: dict[str, Any]) -> dict[str, Any]:
    """Strip the `_orig_mod.` that `torch.compile` puts into names."""
    return {name.replace("_orig_mod.", ""): value for name, value in named.items()}


@torch.no_grad()
def _assign(weights: dict[str, nn.Parameter], values: dict[str, Any]) -> None:
    for name, weight in weights.items():
        weight.copy_(values[name])


@contextmanager
def _borrowed(model: nn.Module) -> Iterator[None]:
    """Restore a module's tensors and modes afterwards. A copy would not do, since it loses their hooks."""
    tensors = [(tensor, tensor.detach().clone(), tensor.grad) for tensor in (*model.parameters(), *model.buffers())]
    modes = [
        (layer, {k: v for k, v in vars(layer).items() if k in ("training", "dropout")}) for layer in model.modules()
    ]
    start_training(model, noise=False)
    try:
        yield
    finally:
        for tensor, values, grad in tensors:
            tensor.detach().copy_(values)
            tensor.grad = grad
        for layer, mode in modes:
            vars(layer).update(mode)
