"""What a model's scores depend on beside its `state_dict`, which is kept wherever its weights are."""

from collections.abc import Collection, Mapping

from lockstep.core.pieces import Divided
from lockstep.engines.engine import DELAYED_SCALES, MODEL_STATE

STATE = "state/"  # before the names of these entries, among a checkpoint's best weights


def is_scored(name: str, weights: Collection[str]) -> bool:
    """Of an engine's state: the attributes that training has changed, and the buffers that are not persistent."""
    return name == MODEL_STATE or (name.startswith("buffers/") and name.partition("/")[2] not in weights)


def scored_state(state: Mapping[str, Divided], weights: Collection[str]) -> dict[str, Divided]:
    """Those entries, and the scales of delayed FP8."""
    is_delayed = "history/amaxes" in state and state["history/amaxes"].shape.numel() > 0
    return {name: t for name, t in state.items() if is_scored(name, weights) or (is_delayed and name == DELAYED_SCALES)}
