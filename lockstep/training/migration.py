"""From checkpoints to an engine's state: joining those of a stack's jobs, and reading those of format 1."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.core.pieces import cut_like, host_copy, joined, local_values
from lockstep.core.torch_private import pytree
from lockstep.core.trees import named_leaves, select, under
from lockstep.engines.engine import DELAYED_SCALES, concatenate, one_member, own_state, own_weights
from lockstep.precision.storage import pack
from lockstep.runs.checkpoints import BEST, Checkpoint
from lockstep.training.assembly import Training

log = logging.getLogger(__name__)

_FORMAT_1_MOMENTS = {"velocity": "momentum_buffer", "mean": "exp_avg", "square": "exp_avg_sq"}
# A job keeps no momentum at 0, unless it shares a stack with one that needs it. The others may come late, or be
# newer than the checkpoint.
_OPTIONAL = ("moments/", "parameter_steps/", "serialized/model", "rounding_seed")


def resume(training: Training, checkpoints: Sequence[Checkpoint]) -> None:
    """Load the engine, and leave in each checkpoint only this rank's part of its best weights. That frees the rest."""
    training.engine.load(stored_state(checkpoints, training))
    has_best = any(name.startswith(BEST) for checkpoint in checkpoints for name in checkpoint.tensors)
    weights = own_weights(training.engine) if has_best else {}
    for checkpoint in checkpoints:
        best = under(BEST, checkpoint.tensors)
        checkpoint.tensors.clear()
        for name, tensor in best.items():
            checkpoint.tensors[BEST + name] = host_copy(cut_like(tensor, weights.get(name)))


def stored_state(checkpoints: Sequence[Checkpoint], training: Training) -> dict[str, Any]:
    """The state of an engine that trains these runs together. Only a sharded one is left tensors in pieces."""
    own = own_state(training.engine)
    is_sharded = training.members.setup.shard is not None
    fresh: dict[str, Any] = {name: t.cpu() if isinstance(t, Tensor) else t for name, t in own.items()}
    size = len(fresh["steps"]) // len(checkpoints)
    parts = []
    for job, checkpoint in enumerate(checkpoints):
        blank = fresh if is_sharded else select(fresh, slice(job * size, (job + 1) * size))
        stored: dict[str, Any] = {
            name: t if is_sharded else joined(t) for name, t in checkpoint.tensors.items() if not name.startswith(BEST)
        }
        if checkpoint.format_version == 1:
            stored = _from_format_1(stored, blank, training, job * size)
        stored = {name: tensor for name, tensor in blank.items() if name.startswith(_OPTIONAL)} | stored
        for name in stored | blank:
            resized = name.startswith(("buffers/", "serialized/"))  # by training itself
            fits = name in stored and (resized or name not in blank or stored[name].shape == blank[name].shape)
            if not fits or (name.startswith("weights/") and name not in blank):
                raise UserError(
                    f"The checkpoint does not fit the model at '{name}'. If the model's code has changed, restore it "
                    "or choose another output_dir."
                )
        parts.append(stored)
    return concatenate(parts) if len(parts) > 1 else parts[0]


def stored_scales(checkpoint: Checkpoint, training: Training) -> Tensor:
    """Only the delayed FP8 scales, for a training with another optimizer."""
    stored: dict[str, Any] = checkpoint.tensors
    if checkpoint.format_version == 1:
        stored = _history(stored, {DELAYED_SCALES: training.engine.state()[DELAYED_SCALES].cpu()}, training)
    return stored[DELAYED_SCALES]


def _trained(stored: dict[str, Tensor]) -> set[str]:
    return {path.partition("/")[0] for path in under("weights/", stored)}


def _from_format_1(
    stored: dict[str, Tensor], blank: dict[str, Tensor], training: Training, first_member: int
) -> dict[str, Tensor]:
    """Format 1 kept a weight that its trial pass had not reached among the buffers, and left its layer unconverted.

    It had names of its own for the moments, and one count of updates for all weights.
    """
    trained = _trained(stored)
    state = {name: tensor for name, tensor in stored.items() if not name.startswith("moments/")}
    for old, new in _FORMAT_1_MOMENTS.items():
        state |= {f"moments/{new}/{name}": tensor for name, tensor in under(f"moments/{old}/", stored).items()}
    for name in under("parameter_steps/", blank):
        state[f"parameter_steps/{name}"] = stored["updates"] * (name in trained)
    for name in training.execution.network.shapes.keys() - trained:
        if f"buffers/{name}" in state:
            state |= _as_weight(name, state.pop(f"buffers/{name}"), blank)
    if memory := under("moments/own/", stored):
        state |= _own_optimizers(memory, stored["updates"], trained, training, first_member)
    return state | _history(stored, blank, training)


def _as_weight(name: str, values: Tensor, blank: dict[str, Tensor]) -> dict[str, Tensor]:
    """In the form, or the two forms, that a storage level has for it."""
    if f"weights/{name}" in blank:
        return {f"weights/{name}": values}
    forms: dict[str, Tensor] = {}
    for path in (f"weights/{name}", f"working/{name}"):
        if f"{path}/data" in blank:
            data, step = pack(values, local_values(blank[f"{path}/data"]).dtype)
            forms |= named_leaves({path: {"data": data, "step": step.expand_as(blank[f"{path}/step"])}})
    return forms


def _history(stored: dict[str, Tensor], blank: dict[str, Tensor], training: Training) -> dict[str, Tensor]:
    """The rows of the layers that format 1 had converted go to their places among today's."""
    network = training.execution.network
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
    memory: dict[str, Tensor], updates: Tensor, trained: set[str], training: Training, first_member: int
) -> dict[str, Tensor]:
    """Format 1 kept only the numbers of another library's optimizer. Two steps on a spare model show their places."""
    members = training.members
    rows = []
    for row in range(math.prod(updates.shape)):
        model = members.models.create(first_member).to(members.setup.device)
        optimizer = members.optimizer(first_member, model)
        if updates.flatten()[row]:
            for name in trained:
                optimizer.parameters[name].grad = torch.full_like(optimizer.parameters[name], 1e-3)
            for _ in range(2):
                optimizer.step(1.0)
            own = {path: tensor.flatten(0, updates.ndim - 1)[row] for path, tensor in memory.items()}
            _fill(optimizer.optimizer, {name: optimizer.parameters[name] for name in trained}, own)
        rows.append(one_member(optimizer.state() | {"updates": updates.flatten()[row]}))
    return {name: tensor.cpu().unflatten(0, updates.shape) for name, tensor in concatenate(rows).items()}


def _fill(optimizer: Any, weights: dict[str, Tensor], memory: dict[str, Tensor]) -> None:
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
