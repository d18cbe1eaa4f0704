"""Parity of two modules, for anyone's own tests."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lockstep.core.errors import UserError, nearest
from lockstep.core.trees import under
from lockstep.modules.activations import ActivationRecorder, hooked
from lockstep.modules.calling import Signature
from lockstep.modules.modes import start_training
from lockstep.parity.findings import TOLERANCES, Finding, Report, Tolerances, report
from lockstep.parity.traces import Trace, differences, gradients_of, update_differences

MakeOptimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


def compare(
    reference: nn.Module,
    candidate: nn.Module,
    batches: Iterable[Sequence[Any]],
    steps: int = 5,
    *,
    loss: Callable[[Any], Tensor] | None = None,
    loss_scale: float = 1.0,
    optimizer: MakeOptimizer | None = None,
    precision: str = "fp32",
    tolerance: float | None = None,
) -> Report:
    """Train two modules side by side, and compare their losses, layer outputs, gradients and updates by name.

    Both should start with the same weights, and are left as they were. Dropout is off. After the first step the
    reference restarts from the candidate's weights, so that errors do not add up.

    Args:
        batches: Tuples of arguments, which are moved to each module's device. They repeat if there are too few.
        loss: From a module's output to one number. By default, the sum of the output, or of the last of several.
        loss_scale: Multiplies the candidate's loss for its backward pass.
        optimizer: From a list of parameters to an optimizer. By default SGD at 0.001 with momentum 0.9.
        precision: The candidate's, named as in the config. It sets the tolerances.
        tolerance: Of every relative error, in place of those.
    """
    if precision not in TOLERANCES:
        raise UserError(f"There is no precision {precision}. Nearest: {nearest(precision, TOLERANCES)}")
    tolerances = TOLERANCES[precision]
    if tolerance is not None:
        tolerances = Tolerances(tolerance, tolerance, tolerance, tolerances.by_layer)
    chosen = [(batch,) if isinstance(batch, Tensor) else batch for batch in itertools.islice(batches, max(steps, 0))]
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
    with _borrowed(reference), _borrowed(candidate), _without_tf32():
        for step, batch in enumerate(itertools.islice(itertools.cycle(chosen), steps), 1):
            run = partial(_trace, batch=batch, loss=loss)
            actual, expected = run(candidate, {}, scale=loss_scale), partial(run, reference)
            findings += differences(step, actual, expected, partial(_in_fp64, run, reference), tolerances)
            before = {name: weight.detach().clone() for name, weight in ours.items()}
            _assign(theirs, before)
            for weights, each in zip((ours, theirs), optimizers, strict=True):
                for name, weight in weights.items():
                    weight.grad = actual.gradients[name].to(weight, copy=True) if name in actual.gradients else None
                each.step()
            findings += update_differences(step, before, {**ours}, {**theirs}, spacing, tolerances.update)
            _assign(theirs, ours)
    return report(findings, steps, notes)


def _trace(
    model: nn.Module,
    along: dict[str, Tensor],
    batch: Sequence[Any],
    loss: Callable[[Any], Tensor] | None,
    scale: float = 1.0,
) -> Trace:
    weight = next(model.parameters())

    def moved(value: Tensor) -> Tensor:
        return value.to(weight.device, weight.dtype if value.is_floating_point() else value.dtype, copy=True)

    recorder = ActivationRecorder(under("0/", along))
    with hooked(model, recorder):
        output = model(*tree_map_only(Tensor, moved, list(batch)))
    terms = loss(output) if loss else _last(output)
    total = terms.sum(dtype=torch.promote_types(terms.dtype, torch.float32)) * scale
    outputs = {f"0/{name}": activation for name, activation in recorder.take().items()}
    gradients = {
        name: grad.to(torch.promote_types(grad.dtype, torch.float32)) / scale
        for name, grad in gradients_of(model, total).items()
    }
    return Trace(total.detach() / scale, _plainly_named(outputs), _plainly_named(gradients), terms.abs().sum().item())


def _last(output: Any) -> Tensor:
    return Signature(output=-1).pick(output)


def _in_fp64(run: Callable[..., Trace], model: nn.Module) -> Trace:
    return run(copy.deepcopy(model).double(), {})


def _plainly_named(named: dict[str, Any]) -> dict[str, Any]:
    """Without what `torch.compile` puts into names."""
    return {name.replace("_orig_mod.", ""): value for name, value in named.items()}


@torch.no_grad()
def _assign(weights: dict[str, nn.Parameter], values: dict[str, Any]) -> None:
    for name, weight in weights.items():
        weight.copy_(values[name])


@contextmanager
def _borrowed(model: nn.Module) -> Iterator[None]:
    """The module itself is used, since a copy would lose the hooks on its tensors."""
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


@contextmanager
def _without_tf32() -> Iterator[None]:
    backends: tuple[Any, ...] = (torch.backends.cudnn, torch.backends.cuda.matmul)
    allowed = [backend.allow_tf32 for backend in backends]
    try:
        for backend in backends:
            backend.allow_tf32 = False
        yield
    finally:
        for backend, before in zip(backends, allowed, strict=True):
            backend.allow_tf32 = before
