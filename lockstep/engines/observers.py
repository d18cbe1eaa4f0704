"""Looking inside a step: the health of its quantised layers, what parity reads, and where it stops being finite.

None of this changes the training, by as much as a bit.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lockstep.engines.functional import FunctionalModel, Number, State
from lockstep.modules.activations import hooked
from lockstep.modules.noise import generators_preserved
from lockstep.modules.tensors import preserved
from lockstep.precision.arithmetic import READINGS, over_calls
from lockstep.precision.context import QuantizerInputs
from lockstep.precision.recipes import ROLES
from lockstep.precision.rerouting import differ
from lockstep.precision.storage import Stored, unpack
from lockstep.precision.wrapper import PrecisionWrapper


def health_is_due(model: FunctionalModel, step: int) -> bool:
    settings = model.settings
    is_time = step % settings.health_every == 0 or step == settings.last_step
    return settings.reads_health and is_time and bool(model.network.layers)


def health(model: FunctionalModel, state: State, passes: Callable[[QuantizerInputs], Any]) -> dict[str, Tensor]:
    """What quantisation does to each converted layer's input, weight and gradient.

    `passes` makes those of the step once more, with the operands that it is given, and gives their `Gradients`.
    """
    layers = model.network.layers
    operands = model.operands(state, len(READINGS))
    if model.network.routers:
        with preserved(model.network.model), generators_preserved(model.network.device):
            plain = passes(operands._replace(is_plain=True)).observed.activations
    observed = passes(operands).observed
    readings = torch.cat(observed.readings, 1)
    by_layer = [readings[layer.rows.start : layer.rows.stop].flatten(0, 1) for layer in layers.values()]
    values = torch.stack([*map(over_calls, by_layer)]).flatten()
    names = [f"fp8/{layer}/{role}/{reading}" for layer in layers for role in ROLES for reading in READINGS]
    found = dict(zip(names, values.unbind(), strict=True))
    for router in model.network.routers:
        chosen = {key: each for key, each in observed.activations.items() if key.endswith(f"experts/{router}")}
        if chosen:
            found[f"rerouted/{router}"] = torch.cat([differ(plain[key], chosen[key]) for key in chosen]).mean()
    return found


def captured(activations: Mapping[str, Tensor], grads: Mapping[str, Stored], unscale: Number) -> dict[str, Tensor]:
    """What a parity check reads of a step: the layers' outputs, and the gradients before they are clipped."""
    found = {f"output/{name}": output for name, output in activations.items()}
    for name, grad in zip(grads, map(unpack, grads.values()), strict=True):
        found[f"gradient/{name}"] = (grad.to_dense() if grad.is_sparse else grad) * unscale
    return found


def first_nonfinite(
    network: PrecisionWrapper, weights: Mapping[str, Stored], replay: Callable[..., None]
) -> str | None:
    """Where a step first leaves the finite numbers: in a weight, going forward, or coming back.

    `replay` makes the step's passes, and calls the function that it is given with their `Gradients`.
    """
    faults = [f"the weight {name}" for name, weight in weights.items() if not _finite(unpack(weight))]

    def check(place: str, values: Tensor | None) -> None:
        if values is not None and not _finite(values):
            faults.append(place)

    def watch(name: str, output: Any) -> None:
        if isinstance(output, Tensor):
            check(f"the output of {name or 'the model'}", output)
            if output.requires_grad:
                output.register_hook(partial(check, f"the gradient that reaches {name or 'the model'}"))

    def check_sums(gradients: Any) -> None:
        grads, observed = gradients
        check("the loss", observed.loss)
        squares = {name: unpack(grads[name]).to_dense().abs().square().sum() for name in weights if name in grads}
        for name in reversed(squares):
            check(f"the norm of the gradient of {name}", squares[name])
        check("the norm of all gradients", torch.as_tensor(sum(squares.values())))

    with preserved(network.model), hooked(network.model, watch), torch.compiler.set_stance("force_eager"):
        replay(check_sums)
    return f"{faults[0]} is not finite" if faults else None


def _finite(values: Tensor) -> bool:
    return bool(values.to_dense().isfinite().all())
