"""From the checkpoints of the jobs that train together to the state of their engine."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from lockstep.core.errors import UserError
from lockstep.core.pieces import cut_like, host_copy, joined
from lockstep.core.trees import select, under
from lockstep.engines.engine import concatenate
from lockstep.migration.checkpoints import upgrade_state
from lockstep.runs.checkpoints import BEST, Checkpoint
from lockstep.training.assembly import Training

# A job keeps no momentum at 0, unless it shares a stack with one that needs it. The others may come late, or be
# newer than the checkpoint.
_OPTIONAL = ("moments/", "parameter_steps/", "serialized/model", "rounding_seed")


def resume(training: Training, checkpoints: Sequence[Checkpoint]) -> None:
    """Load the engine, and leave in each checkpoint only this rank's part of its best weights. That frees the rest."""
    training.engine.load(stored_state(checkpoints, training))
    has_best = any(name.startswith(BEST) for checkpoint in checkpoints for name in checkpoint.tensors)
    weights = training.engine.own_weights() if has_best else {}
    for checkpoint in checkpoints:
        best = under(BEST, checkpoint.tensors)
        checkpoint.tensors.clear()
        for name, tensor in best.items():
            checkpoint.tensors[BEST + name] = host_copy(cut_like(tensor, weights.get(name)))


def stored_state(checkpoints: Sequence[Checkpoint], training: Training) -> dict[str, Any]:
    """The state of an engine that trains these runs together. Only a sharded one is left tensors in pieces."""
    own = training.engine.own_state()
    is_sharded = training.members.setup.shard is not None
    fresh: dict[str, Any] = {name: t.cpu() if isinstance(t, Tensor) else t for name, t in own.items()}
    size = len(fresh["steps"]) // len(checkpoints)
    parts = []
    for job, checkpoint in enumerate(checkpoints):
        blank = fresh if is_sharded else select(fresh, slice(job * size, (job + 1) * size))
        stored: dict[str, Any] = {
            name: t if is_sharded else joined(t) for name, t in checkpoint.tensors.items() if not name.startswith(BEST)
        }
        spare = partial(training.members.spare_optimizer, job * size)
        stored = upgrade_state(checkpoint.format_version, stored, blank, training.execution.network, spare)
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
