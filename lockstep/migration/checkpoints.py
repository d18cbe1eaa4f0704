"""Reading the tensors of an earlier format's checkpoint as today's."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.core.pieces import local_values
from lockstep.core.serialization import deserialize
from lockstep.core.torch_private import pytree
from lockstep.core.trees import named_leaves, under
from lockstep.engines.engine import DELAYED_SCALES, MODEL_STATE, concatenate, one_member
from lockstep.optim.scheduled import ScheduledOptimizer
from lockstep.precision.storage import pack
from lockstep.precision.wrapper import PrecisionWrapper

log = logging.getLogger(__name__)

_FORMAT_1_MOMENTS = {"velocity": "momentum_buffer", "mean": "exp_avg", "square": "exp_avg_sq"}

Tensors = dict[str, Any]


def upgrade_state(
    version: int, stored: Tensors, blank: Tensors, network: PrecisionWrapper, spare: Callable[[], ScheduledOptimizer]
) -> Tensors:
    """Format 1 kept a weight that its trial pass had not reached among the buffers, and left its layer unconverted.

    It had names of its own for the moments, and one count of updates for all weights. `blank` is a new engine's state.
    """
    if version > 1:
        return stored
    trained = _trained(stored)
    state = {name: tensor for name, tensor in stored.items() if not name.startswith("moments/")}
    for old, new in _FORMAT_1_MOMENTS.items():
        state |= {f"moments/{new}/{name}": tensor for name, tensor in under(f"moments/{old}/", stored).items()}
    for name in under("parameter_steps/", blank):
        state[f"parameter_steps/{name}"] = stored["updates"] * (name in trained)
    for name in network.shapes.keys() - trained:
        if f"buffers/{name}" in state:
            state |= _as_weight(name, state.pop(f"buffers/{name}"), blank)
    if memory := under("moments/own/", stored):
        state |= _own_optimizers(memory, stored["updates"], trained, spare)
    return state | _history(stored, blank, network)


def upgrade_scales(version: int, stored: Tensors, blank: Tensor, network: PrecisionWrapper) -> Tensor:
    """Only the delayed FP8 scales, for a training with another optimizer."""
    return (stored if version > 1 else _history(stored, {DELAYED_SCALES: blank.cpu()}, network))[DELAYED_SCALES]


def has_other_layers(stored: Tensors, own: Tensors) -> bool:
    """Whether an Ensemble's state is of a format that quantised other layers than its `own` has."""
    return DELAYED_SCALES in stored and 0 < stored[DELAYED_SCALES].shape[1] != own[DELAYED_SCALES].shape[1]


def state_of_bare_weights(file: Path, step: int, last_step: int, last_state: Tensors) -> Tensors:
    """An earlier format kept no state with its weights, and so has only that of its last checkpoint."""
    if step == last_step:
        return last_state
    rows = last_state[MODEL_STATE].flatten(0, -2) if MODEL_STATE in last_state else ()
    if any((deserialize(row) or {}).get("attributes") for row in rows):
        raise UserError(
            f"{file} was saved without the attributes that training changes in this model. Use weights=model, "
            f"or train again with train.max_steps={step}."
        )
    return {}


def _as_weight(name: str, values: Tensor, blank: Tensors) -> Tensors:
    """In the form, or the two forms, that a storage level has for it."""
    if f"weights/{name}" in blank:
        return {f"weights/{name}": values}
    forms: Tensors = {}
    for path in (f"weights/{name}", f"working/{name}"):
        if f"{path}/data" in blank:
            data, step = pack(values, local_values(blank[f"{path}/data"]).dtype)
            forms |= named_leaves({path: {"data": data, "step": step.expand_as(blank[f"{path}/step"])}})
    return forms


def _history(stored: Tensors, blank: Tensors, network: PrecisionWrapper) -> Tensors:
    """The rows of the layers that format 1 had converted go to their places among today's."""
    axis = stored["updates"].ndim
    layers = list(network.layers.values())
    count = stored[DELAYED_SCALES].shape[axis]
    trained = _trained(stored)
    candidates = [
        layers,
        [layer for name, layer in network.layers.items() if network.calls.get(name)],
        [layer for layer in layers if layer.weight_name in trained or layer.weight_name not in network.shapes],
    ]
    then = next((chosen for chosen in candidates if len(chosen) == count), None)
    history = {path: blank[path].clone() for path in (DELAYED_SCALES, "history/amaxes") if path in blank}
    if then is None:
        log.warning("The checkpoint does not say which layers its FP8 scales belong to, so they start afresh.")
    for path, rows in history.items() if then else ():
        rows.movedim(axis, 0)[[layer.index for layer in then or ()]] = stored[path].movedim(axis, 0)
    return history


def _own_optimizers(
    memory: Tensors, updates: Tensor, trained: set[str], spare: Callable[[], ScheduledOptimizer]
) -> Tensors:
    """Format 1 kept only the numbers of another library's optimizer. Two steps on a spare model show their places."""
    rows = []
    for row in range(math.prod(updates.shape)):
        optimizer = spare()
        if updates.flatten()[row]:
            for name in trained:
                optimizer.parameters[name].grad = torch.full_like(optimizer.parameters[name], 1e-3)
            for _ in range(2):
                optimizer.step(1.0)
            own = {path: tensor.flatten(0, updates.ndim - 1)[row] for path, tensor in memory.items()}
            _fill(optimizer.optimizer, {name: optimizer.parameters[name] for name in trained}, own)
        rows.append(one_member(optimizer.state() | {"updates": updates.flatten()[row]}))
    return {name: tensor.cpu().unflatten(0, updates.shape) for name, tensor in concatenate(rows).items()}


def _fill(optimizer: Any, weights: Tensors, memory: Tensors) -> None:
    def stored(path: Any, like: Any) -> Any:
        held = memory.get(pytree.keystr(path))
        if held is None:
            return like
        return held.to(like.device, copy=True) if isinstance(like, Tensor) else type(like)(held.item())

    state = {name: dict(optimizer.state[weight]) for name, weight in weights.items()}
    filled = pytree.tree_map_with_path(stored, {"state": state, "groups": optimizer.param_groups})
    optimizer.state.update({weights[name]: own for name, own in filled["state"].items()})
    for group, own in zip(optimizer.param_groups, filled["groups"], strict=True):
        group.update(own)


def _trained(stored: Tensors) -> set[str]:
    return {path.partition("/")[0] for path in under("weights/", stored)}
