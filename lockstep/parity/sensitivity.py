"""Where a low precision does its damage: each matmul is quantised alone, and the gradient compared with fp32's.

One measure serves all three matmuls of a layer, since training feels each of them only through the gradient.
"""

import glob
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.core.batch import collated
from lockstep.core.containers import copied
from lockstep.core.errors import UserError
from lockstep.core.trees import select
from lockstep.modules.modes import frozen_modules, start_training
from lockstep.modules.spec import seed_host
from lockstep.modules.tensors import load_stored_state_dict, preserved
from lockstep.precision.casts import NO_HISTORY
from lockstep.precision.context import Clock, QuantizerContext, QuantizerInputs
from lockstep.precision.conversion import Conversion
from lockstep.precision.coverage import Coverage, LayerPass
from lockstep.precision.policy import Precision
from lockstep.precision.recipes import PASSES, ROLES, Recipe
from lockstep.training.assembly import Training, assemble
from lockstep.training.setup import Setup

GradientsByModule = dict[str, list[Tensor]]

_NEGLIGIBLE = 1e-8  # of the mean square of all gradients: below it, a module's own is mostly fp32's rounding


def damage_in_training(
    training: Training, last_step: int, batches: int, advance: Callable[[int], None] = lambda _: None
) -> dict[LayerPass, float]:
    """The mean damage at evenly spaced points of the same training in fp32, which has one member."""
    members = training.members
    layers = list(training.execution.network.layers)
    setup = members.setup
    assert isinstance(setup, Setup)
    exact = assemble(replace(setup, precision=Precision(), backend="auto", ema=None, scheduler=None))
    model = members.prepared(0)
    start_training(model, frozen_modules(model))
    signature = members.models.signature(model)
    totals: dict[LayerPass, float] = defaultdict(float)
    done = 0
    for number in range(1, batches + 1):
        for step in range(done + 1, last_step * number // batches + 1):
            exact.engine.step(exact.loader.batch(step), step)
            done = step
        if diverged_at := int(exact.engine.diverged_at()[0]):
            raise UserError(f"The training diverges in fp32 too, at step {diverged_at}. Lower optimizer.lr.")
        load_stored_state_dict(model, select(exact.engine.weights(), 0))
        batch = collated(*select(exact.loader.batch(done + number).member(0), slice(members.settings.micro_batch)))

        def loss(batch: Any = batch) -> Tensor:
            return exact.task.loss(signature.call(model, copied(batch[0])), batch[1]).total

        for matmul, value in damage(model, loss, members.precision, layers, seed=number).items():
            totals[matmul] += value / batches
        advance(number)
    return dict(totals)


def damage(
    model: nn.Module, loss: Callable[[], Tensor], precision: Precision, layers: Sequence[str], seed: int = 0
) -> dict[LayerPass, float]:
    """For each matmul, the squared relative error of the gradient when it alone is quantised.

    The error is taken module by module, as an optimizer such as Adam sees it, and averaged over the parameters.
    """
    assert precision.recipe
    exact = _gradients(model, loss, seed)
    found = {}
    for number, layer in enumerate(layers):
        key = torch.tensor(seed * len(layers) + number)
        operands = QuantizerInputs(torch.full((1, len(ROLES)), NO_HISTORY), torch.zeros(1, 1, len(ROLES), 0), key=key)
        for name in PASSES:
            alone = Recipe(**{name: getattr(precision.recipe, name)})
            asked = replace(precision, recipe=alone, include=(glob.escape(layer),), exclude=())
            context = QuantizerContext(Clock())
            conversion = Conversion(model, asked, "emulated", context)
            context.load(operands)
            found[layer, name] = _relative_error(_gradients(model, loss, seed), exact)
            conversion.undo()
    return found


def _gradients(model: nn.Module, loss: Callable[[], Tensor], seed: int) -> GradientsByModule:
    torch.manual_seed(seed)  # for the same noise in every pass
    seed_host(seed)
    model.zero_grad()
    with preserved(model, parameters=True):
        loss().backward()
    grads: GradientsByModule = defaultdict(list)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
            grads[name.rpartition(".")[0]].append(grad)
    return grads


def _relative_error(grads: GradientsByModule, exact: GradientsByModule) -> float:
    sizes = {name: sum(map(torch.numel, own)) for name, own in exact.items()}
    signal = {name: sum(float(grad.abs().square().sum()) for grad in own) for name, own in exact.items()}
    floor = _NEGLIGIBLE * sum(signal.values()) / sum(sizes.values())
    total = 0.0
    for name, own in exact.items():
        noise = sum(float((a - b).abs().square().sum()) for a, b in zip(grads[name], own, strict=True))
        if noise:
            total += sizes[name] * noise / max(signal[name], floor * sizes[name], 1e-300)
    return total / sum(sizes.values()) if math.isfinite(total) else math.inf


def spared(damages: Mapping[LayerPass, float], coverage: Coverage, share: float) -> tuple[list[LayerPass], float]:
    """Choose the matmuls to leave unquantised, by their damage for each FLOP. Also return the coverage left."""
    # A matmul that the trial pass did not reach costs nothing that is known, and stays quantised.
    costs = {matmul: coverage.low[matmul] for matmul in damages if coverage.low.get(matmul)}
    chosen = []
    left = coverage.share
    for matmul in sorted(costs, key=lambda matmul: -damages[matmul] / costs[matmul]):
        if damages[matmul] > 0 and left - costs[matmul] >= share - 1e-9:
            chosen.append(matmul)
            left -= costs[matmul]
    return chosen, left
