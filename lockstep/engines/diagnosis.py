"""Extra eager passes that look inside a step. They leave the training as it was, bit for bit."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lockstep.modules.activations import hooked
from lockstep.modules.tensors import preserved
from lockstep.precision.arithmetic import READINGS, over_calls
from lockstep.precision.network import Network
from lockstep.precision.recipes import ROLES
from lockstep.precision.storage import Stored, unpack


def health(network: Network, readings: Sequence[Tensor]) -> dict[str, Tensor]:
    """What quantisation does to each converted layer's input, weight and gradient, from a pass's full readings."""
    values = over_calls(torch.cat(list(readings), 1)).flatten()
    names = [f"fp8/{layer}/{role}/{reading}" for layer in network.layers for role in ROLES for reading in READINGS]
    return dict(zip(names, values.unbind(), strict=True))


def first_nonfinite(
    network: Network, weights: Mapping[str, Stored], replay: Callable[[], tuple[Tensor, Mapping[str, Stored]]]
) -> str | None:
    """Where a step first leaves the finite numbers: in a weight, going forward, or coming back.

    `replay` makes the step's passes, and gives the loss and the gradients.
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

    with preserved(network.model), hooked(network.model, watch), torch.compiler.set_stance("force_eager"):
        loss, grads = replay()
    check("the loss", loss)
    squares = {name: unpack(grads[name]).to_dense().abs().square().sum() for name in weights if name in grads}
    for name in reversed(squares):
        check(f"the norm of the gradient of {name}", squares[name])
    check("the norm of all gradients", torch.as_tensor(sum(squares.values())))
    return f"{faults[0]} is not finite" if faults else None


def _finite(values: Tensor) -> bool:
    return bool(values.to_dense().isfinite().all())
